"""Implements llama.cpp's `n_indent` and `t_max_predict_ms`, with which its editor plugins end a code completion."""

from syclama.chat import Part
from syclama.generation import Sequence
from syclama.llm.answer import Delta


class LineLimits:
    """Ends one answer before a line that is indented too little, or at the first newline after its time is up."""

    def __init__(self, sequence: Sequence, n_indent: int, max_milliseconds: int) -> None:
        """A limit of 0 or less is none."""
        self._sequence = sequence
        self._n_indent = n_indent
        self._max_milliseconds = max_milliseconds
        self._indent: int | None = None  # It is None unless the answer is in the indentation of a new line.
        self._is_reached = False

    def _length_kept(self, text: str) -> int:
        """Return how many characters of new text come before a limit, and note whether one was reached."""
        for index, character in enumerate(text):
            if self._indent is not None and character in " \t":
                self._indent += 1
                continue
            if self._indent is not None and self._indent < self._n_indent:
                self._is_reached = True
                return index
            self._indent = 0 if character == "\n" else None
        _, decode_seconds = self._sequence.seconds()
        if "\n" in text and 0 < self._max_milliseconds < 1e3 * decode_seconds:
            self._is_reached = True
        return len(text)

    def apply(self, delta: Delta) -> Delta:
        """Return new output without what lies past a limit. At a limit, ask the engine to end the sequence."""
        if self._is_reached:  # The scheduler may have gone on for some steps.
            delta = delta._replace(parts=[], logprobs=[], tokens=[])
        else:
            text = "".join(part.text for part in delta.parts)
            delta = delta._replace(parts=[Part("content", text[: self._length_kept(text)])])
            if self._is_reached:
                self._sequence.requested_finish = "length"
        if self._is_reached and delta.finish:
            return delta._replace(finish="length", stop=None)
        return delta
