"""Decides who may use the server: clients with an API key, and no web page but ours and those that were listed."""

import hmac
import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from urllib.parse import urlsplit

from syclama.server.errors import HttpError


def is_loopback(host: str | None) -> bool:
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return f".{host}".endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _normalize_origin(origin: str) -> str:
    """Return an origin in lower case, without a final slash or a default port."""
    origin = origin.strip().lower().removesuffix("/")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


@dataclass(frozen=True)
class Guards:
    """The server's access rules. Each check takes a request's headers, and raises an `HttpError` if they fail."""

    keys: Sequence[str] = ()
    """These are the valid API keys. If there are none, no key is needed."""
    origins: Sequence[str] = ()
    """These come from --cors-origins. Their web pages may send requests, and "*" stands for all."""
    on_loopback: bool = True
    """Says whether the server listens on a loopback address."""

    def is_listed_origin(self, origin: str) -> bool:
        if not origin:
            return False
        return "*" in self.origins or _normalize_origin(origin) in map(_normalize_origin, self.origins)

    def check_origin(self, headers: Mapping[str, str]) -> None:
        origin = _normalize_origin(headers.get("origin", ""))
        # Editors and extensions send origins of other schemes, which no web page can have.
        is_web_page = origin.startswith(("http:", "https:", "null"))
        if is_web_page and not self.is_listed_origin(origin) and not self._is_our_page(origin, headers):
            raise HttpError(
                403, f"a web page of the origin {origin[:200]} may not use this server unless --cors-origins names it"
            )

    def _is_our_page(self, origin: str, headers: Mapping[str, str]) -> bool:
        if origin == "null":
            return False
        try:
            url = urlsplit(origin)
        except ValueError:
            url = urlsplit("")
        # Anyone can point a name of theirs at loopback (DNS rebinding), and their page then passes for ours.
        if self.on_loopback and not self.keys and not is_loopback(url.hostname):
            return False
        our_origin = _normalize_origin(f"{url.scheme}://{headers.get('host', '')}")
        return origin == our_origin or headers.get("sec-fetch-site") == "same-origin"

    def check_key(self, headers: Mapping[str, str]) -> None:
        """Accept a key as a bearer token, as OpenAI's clients send it, or in x-api-key, as Anthropic's do."""
        if not self.keys:
            return
        scheme, _, credentials = headers.get("authorization", "").partition(" ")
        bearer_token = credentials if scheme.lower() == "bearer" else ""
        offered = [text.strip().encode("latin-1") for text in (bearer_token, headers.get("x-api-key", ""))]
        valid = [key.encode(errors="surrogateescape") for key in self.keys]
        # All pairs are compared, so that the time taken does not tell which key matched.
        matches = [hmac.compare_digest(text, key) for key in valid for text in offered]
        if not any(matches):
            raise HttpError(401, "the API key is missing or wrong", code="invalid_api_key")
