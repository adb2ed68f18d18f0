"""The HTTP server, with OpenAI's, Anthropic's and llama.cpp's APIs and a chat page.

`app` lists the routes. A route parses its body (`bodies`), `hosting` finds its model in the pool, and `service` turns
the body into sequences for that model's engine, which `worker` steps in a thread of its own. The output comes back
through `delta_stream`, and the protocol's `Formatter` writes it as JSON or as server-sent events.
"""

from syclama.server.app import serve
from syclama.server.guards import Guards
from syclama.server.hosting import Hosting, HostingOptions
from syclama.server.log import Log

__all__ = ["Guards", "Hosting", "HostingOptions", "Log", "serve"]
