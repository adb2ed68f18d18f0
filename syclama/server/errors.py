"""Refusals. Each protocol has its own shape for them."""

from typing import Any

from sycl_backend import Error

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    501: "not_supported_error",
}


class HttpError(Exception):
    """An error that the client is told of, with its HTTP status."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None, private: str = ""
    ) -> None:
        """The `private` part of the message may quote the request, and stays out of the log."""
        super().__init__(message)
        self.status, self.param, self.code = status, param, code
        self.reason = message.replace(private, "(the client was told more)") if private else message

    @classmethod
    def of(cls, error: Exception) -> "HttpError":
        if isinstance(error, HttpError):
            return error
        if isinstance(error, RecursionError):
            return cls(400, "the body is nested too deeply")
        if not isinstance(error, Error):
            return cls(500, "the server failed; its log says how")
        code = getattr(error, "code", None)
        # An answer that breaks its schema gets a 400 too, since clients would repeat a 500 unasked.
        status = 501 if code == "not_supported" else 400
        return cls(status, str(error), getattr(error, "field", None), code, getattr(error, "detail", ""))

    @property
    def kind(self) -> str:
        return _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")

    @property
    def body(self) -> dict[str, Any]:
        """In OpenAI's shape."""
        return {"error": {"message": str(self), "type": self.kind, "param": self.param, "code": self.code}}
