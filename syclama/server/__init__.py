"""The HTTP server, with OpenAI's, Anthropic's and llama.cpp's APIs and a chat page.

`app` lists the routes. A route parses its body (`bodies`), and `service` turns that into sequences for the engine,
which `worker` steps in a thread of its own. The output comes back through `delta_stream`, and the protocol's
`Formatter` writes it as JSON or as server-sent events.
"""

from syclama.server.app import serve
from syclama.server.guards import Guards

__all__ = ["Guards", "serve"]
