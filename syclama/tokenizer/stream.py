"""Text from tokens that arrive one at a time."""

import codecs
from collections.abc import Callable


class TextStream:
    """Holds back the bytes of a character until its last token arrives."""

    def __init__(self, piece: Callable[[int], bytes]) -> None:
        self._piece = piece
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, token: int) -> str:
        return self._decoder.decode(self._piece(token))

    @property
    def is_within_character(self) -> bool:
        return bool(self._decoder.getstate()[0])

    def flush(self) -> str:
        """End the text. A character that was left unfinished becomes U+FFFD."""
        return self._decoder.decode(b"", final=True)
