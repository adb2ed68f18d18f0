"""Groups an answer's output into content blocks, as both Anthropic's Messages and OpenAI's Responses API present it.

The output arrives as deltas, whose parts are pieces of "content", of "reasoning" or of a tool call. A call comes as
"begin" and pieces of "arguments" if it is streamed, and always ends with a "call" that has all its arguments.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal

from syclama.llm.answer import Delta
from syclama.server.formatter import is_new_output, new_call_id


@dataclass
class Block:
    """An unbroken stretch of content or of reasoning, or one tool call."""

    kind: str  # This is "content", "reasoning" or "call".
    index: int
    name: str = ""  # Only a call has one.
    id: str = field(default_factory=new_call_id)
    pieces: list[str] = field(default_factory=list)
    is_complete: bool = True  # This is False for a call that is still being generated, or that broke off.

    @property
    def text(self) -> str:
        return "".join(self.pieces)


# After a "piece", the new text is the last of the block's pieces.
BlockChange = tuple[Literal["start", "piece", "end"], Block]


class BlockBuilder:
    """Sorts an answer's deltas into blocks, and reports each change, from which a protocol makes its events."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._current: Block | None = None

    def add(self, delta: Delta) -> Iterator[BlockChange]:
        for part in filter(is_new_output, delta.parts):
            block_kind = "call" if part.name else part.kind
            if part.kind == "begin" or self._current is None or self._current.kind != block_kind:
                yield from self._end_block()
                self._current = Block(block_kind, len(self.blocks), part.name, is_complete=not part.name)
                self.blocks.append(self._current)
                yield "start", self._current
            block = self._current
            repeats_streamed_arguments = part.kind == "call" and bool(block.pieces)
            if part.text and not repeats_streamed_arguments:
                block.pieces.append(part.text)
                yield "piece", block
            if part.kind == "call":
                block.is_complete = True
                yield from self._end_block()
        if delta.finish:
            yield from self._end_block()

    def _end_block(self) -> Iterator[BlockChange]:
        if block := self._current:
            self._current = None
            yield "end", block


def blocks_of(whole_answer: Delta) -> list[Block]:
    builder = BlockBuilder()
    for _change in builder.add(whole_answer):
        pass
    return builder.blocks
