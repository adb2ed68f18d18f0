"""Turns a request's images into the markers and tiles that stand for them in its prompt.

A client sends a conversation's whole history with each request, and the KV cache already has the earlier images. All
that a request needs of those is their number of tokens and their keys. So these are remembered by a hash of each
file, and only the latest images' pixels are kept. An older one is decoded again if it must be encoded after all.
"""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Generic, TypeVar

from sycl_backend import Error
from syclama.layers.network import Network
from syclama.llm.image_parts import ImageData
from syclama.runtime.prompt import ImageSpan, Prompt, mrope_positions
from syclama.tokenizer import Tokenizer
from syclama.vision import ImageEncoder, Tile
from syclama.vision.decode import decode

_MAX_PIXEL_BYTES = 256 << 20
_MAX_OUTLINES = 4096

# This is what stands for an image: the texts of markers, and spans that do not know their start yet.
Layout = list[str | ImageSpan]
# This is a layout with only each tile's grid and key.
_Outline = list[str | tuple[tuple[int, int], bytes]]
Value = TypeVar("Value")


class _RecentlyUsed(Generic[Value]):
    """Keeps the most recently used values whose sizes add up to `capacity`. Any thread may use it."""

    def __init__(self, capacity: int, size_of: Callable[[Value], int]) -> None:
        self._capacity = capacity
        self._size_of = size_of
        self._values = OrderedDict[bytes, Value]()
        self._size = 0
        self._lock = threading.Lock()

    def get(self, key: bytes) -> Value | None:
        with self._lock:
            if key in self._values:
                self._values.move_to_end(key)
            return self._values.get(key)

    def add(self, key: bytes, value: Value) -> None:
        with self._lock:
            if key not in self._values:
                self._values[key] = value
                self._size += self._size_of(value)
            while self._size > self._capacity and len(self._values) > 1:
                _, oldest = self._values.popitem(last=False)
                self._size -= self._size_of(oldest)


class ImageProcessor:
    """Decodes and resizes images for one encoder, and makes prompts with them. It works in the caller's thread."""

    def __init__(self, encoder: ImageEncoder, tokenizer: Tokenizer, network: Network, max_tokens: int | None) -> None:
        """One image may become `max_tokens` tokens."""
        self._encoder = encoder
        self._tokenizer = tokenizer
        self._uses_mrope = network.uses_mrope
        self._max_tokens = max_tokens
        self._outlines = _RecentlyUsed[_Outline](_MAX_OUTLINES, lambda outline: 1)
        self._pixels = _RecentlyUsed[list[str | Tile]](_MAX_PIXEL_BYTES, _pixel_bytes)

    def lay_out(self, image: ImageData) -> Layout:
        if isinstance(image, bytes):
            digest = hashlib.sha256(image).digest()
            outline = self._outlines.get(digest)
            if outline is None:
                outline = _outline_of(self._pieces_of_file(image, digest))
                self._outlines.add(digest, outline)
            return self._layout(outline, partial(self._pieces_of_file, image, digest))
        # Its owner may change a Pillow image at any time, so the prompt keeps the tiles.
        pieces = self._pieces(image)
        return self._layout(_outline_of(pieces), lambda: pieces)

    def prompt(self, pieces: list[str | Layout], tokenize_start: Callable[[str], list[int]], guard: str = "") -> Prompt:
        """Make a prompt of texts and images. `tokenize_start` gets the text before the first tile, and may add BOS."""
        # A marker's line breaks may merge with the text beside them, so all text between two tiles is tokenized whole.
        texts = [""]
        tiles = []
        for piece in pieces:
            for part in [piece] if isinstance(piece, str) else piece:
                if isinstance(part, str):
                    texts[-1] += part
                else:
                    tiles.append(part)
                    texts.append("")
        tokens = tokenize_start(texts[0])
        spans = []
        for tile, text in zip(tiles, texts[1:], strict=True):
            spans.append(tile._replace(start=len(tokens)))
            tokens += [self._placeholder] * tile.n_tokens
            tokens += self._tokenizer.encode(text, special=True, bos=False, guard=guard)
        if not self._uses_mrope:
            return Prompt(tokens, spans)
        return Prompt(tokens, spans, mrope_positions(len(tokens), [(span.start, span.grid) for span in spans]))

    @cached_property
    def _placeholder(self) -> int:
        """The model never reads this token, so 0 serves where a file's vocabulary ends before it."""
        tokens = self._tokenizer.encode(self._encoder.placeholder, special=True, bos=False)
        return tokens[0] if len(tokens) == 1 else 0

    def _pieces(self, image: ImageData) -> list[str | Tile]:
        try:
            return self._encoder.lay_out(decode(image), self._max_tokens)
        except MemoryError:
            raise Error("there is not enough memory to resize the image; scale it down") from None

    def _pieces_of_file(self, data: bytes, digest: bytes) -> list[str | Tile]:
        pieces = self._pixels.get(digest)
        if pieces is None:
            pieces = self._pieces(data)
            self._pixels.add(digest, pieces)
        return pieces

    def _layout(self, outline: _Outline, load_pieces: Callable[[], list[str | Tile]]) -> Layout:
        def load_tile(index: int) -> Tile:
            tile = load_pieces()[index]
            assert isinstance(tile, Tile)
            return tile

        layout: Layout = []
        for index, piece in enumerate(outline):
            if isinstance(piece, str):
                layout.append(piece)
            else:
                grid, key = piece
                layout.append(ImageSpan(0, grid, key, self._encoder.is_two_way, partial(load_tile, index)))
        return layout


def _outline_of(pieces: list[str | Tile]) -> _Outline:
    return [piece if isinstance(piece, str) else (piece.grid, piece.key) for piece in pieces]


def _pixel_bytes(pieces: list[str | Tile]) -> int:
    return sum(piece.pixels.nbytes for piece in pieces if isinstance(piece, Tile))
