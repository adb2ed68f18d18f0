"""The server: OpenAI's, Anthropic's and llama.cpp's protocols, and a page. It needs the `serve` extra."""

from syclama.server.app import serve
from syclama.server.guards import Guards

__all__ = ["Guards", "serve"]
