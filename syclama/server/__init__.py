"""The OpenAI-compatible server. It needs the `serve` extra."""

from syclama.server.app import serve
from syclama.server.service import Service

__all__ = ["Service", "serve"]
