"""An answer as a row of blocks, which is how Anthropic's messages and OpenAI's responses both have it."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from syclama.llm.answer import Delta
from syclama.server.shapes import call_id, streamed


@dataclass
class Block:
    """A run of text, a run of reasoning, or one call."""

    kind: str  # content, reasoning or call
    index: int
    name: str = ""
    id: str = field(default_factory=call_id)
    pieces: list[str] = field(default_factory=list)
    is_complete: bool = True

    @property
    def text(self) -> str:
        return "".join(self.pieces)


Change = tuple[Literal["start", "piece", "end"], Block]


class Blocks:
    """Sorts an answer's deltas into blocks, and tells of each change."""

    def __init__(self) -> None:
        self.all: list[Block] = []
        self._open: Block | None = None

    def _close(self) -> Iterator[Change]:
        if block := self._open:
            self._open = None
            yield "end", block

    def add(self, delta: Delta) -> Iterator[Change]:
        for kind, text, name in filter(streamed, delta.parts):
            own = "call" if name else kind
            if kind == "begin" or not self._open or self._open.kind != own:
                yield from self._close()
                self.all.append(Block(own, len(self.all), name, is_complete=not name))
                self._open = self.all[-1]
                yield "start", self._open
            if text and not (kind == "call" and self._open.pieces):
                self._open.pieces.append(text)
                yield "piece", self._open
            if kind == "call":
                self._open.is_complete = True
                yield from self._close()
        if delta.finish:
            yield from self._close()

    @classmethod
    def of(cls, whole: Delta) -> list[Block]:
        blocks = cls()
        for _ in blocks.add(whole):
            pass
        return blocks.all
