"""Defines the error that ends a request with an HTTP status, and maps other exceptions to it."""

from typing import Any

from sycl_backend import Error

_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    501: "not_supported_error",
}


class HttpError(Exception):
    """An error that the client is told of. `param` and `code` are the fields of those names in OpenAI's errors."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None, private: str = ""
    ) -> None:
        """The `private` part of the message may quote the request, and stays out of the log."""
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code
        self.log_message = message.replace(private, "(the client was told more)") if private else message

    @classmethod
    def from_exception(cls, error: Exception) -> "HttpError":
        """The library's own `Error` means bad input. Any unknown exception is our bug, and becomes a 500."""
        if isinstance(error, HttpError):
            return error
        if isinstance(error, RecursionError):
            return cls(400, "the body is nested too deeply")
        if not isinstance(error, Error):
            return cls(500, "the server failed; its log says how")
        code = getattr(error, "code", None)
        # An answer that breaks its schema gets a 400 too, since clients would retry a 500 unasked.
        status = 501 if code == "not_supported" else 400
        return cls(status, str(error), getattr(error, "field", None), code, getattr(error, "detail", ""))

    @property
    def error_type(self) -> str:
        return _ERROR_TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")

    @property
    def openai_body(self) -> dict[str, Any]:
        return {"error": {"message": str(self), "type": self.error_type, "param": self.param, "code": self.code}}
