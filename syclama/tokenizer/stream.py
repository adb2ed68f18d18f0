"""Detokenizes incrementally, as generated tokens arrive one at a time."""

import codecs
from collections.abc import Callable


class TextStream:
    """A UTF-8 decoder for tokens. One character may span several tokens, so its bytes wait for the last of them."""

    def __init__(self, token_to_bytes: Callable[[int], bytes]) -> None:
        self._token_to_bytes = token_to_bytes
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        """Return the characters that this token completes, which may be none."""
        return self._decoder.decode(self._token_to_bytes(token))

    def flush(self) -> str:
        """End the text. A character that was left unfinished becomes U+FFFD."""
        return self._decoder.decode(b"", final=True)
