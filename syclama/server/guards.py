"""Who may ask: those with a key, and no web page but ours and those that were named."""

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


def _plain(origin: str) -> str:
    origin = origin.strip().lower().removesuffix("/")
    return origin.removesuffix(":443" if origin.startswith("https:") else ":80")


@dataclass(frozen=True)
class Guards:
    keys: Sequence[str] = ()
    origins: Sequence[str] = ()  # of other web pages that may ask, or *
    on_loopback: bool = True

    def names(self, origin: str) -> bool:
        return bool(origin) and ("*" in self.origins or _plain(origin) in map(_plain, self.origins))

    def check_origin(self, headers: Mapping[str, str]) -> None:
        """Editors and extensions send origins of other schemes, which no web page can have."""
        origin = _plain(headers.get("origin", ""))
        if not origin.startswith(("http:", "https:", "null")) or self.names(origin):
            return
        try:
            parts = urlsplit(origin)
        except ValueError:
            parts = urlsplit("")
        own = _plain(f"{parts.scheme}://{headers.get('host', '')}")
        is_ours = origin != "null" and (origin == own or headers.get("sec-fetch-site") == "same-origin")
        # Anyone can point a name of theirs at loopback, and their page then passes for ours.
        if not is_ours or (self.on_loopback and not self.keys and not is_loopback(parts.hostname)):
            raise HttpError(
                403, f"a web page of the origin {origin[:200]} may not use this server unless --cors-origins names it"
            )

    def check_key(self, headers: Mapping[str, str]) -> None:
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        given = [
            text.strip().encode("latin-1")
            for text in (bearer * (scheme.lower() == "bearer"), headers.get("x-api-key", ""))
        ]
        matches = [
            hmac.compare_digest(text, key.encode(errors="surrogateescape")) for key in self.keys for text in given
        ]
        if self.keys and not any(matches):
            raise HttpError(401, "the API key is missing or wrong", code="invalid_api_key")
