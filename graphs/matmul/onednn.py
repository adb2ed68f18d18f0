"""Prompt matmul through oneDNN."""

from collections.abc import Mapping

from dequant import Format
from graphs.matmul.product import Piece, Product
from sycl_backend import DeviceFacts, Recording


def candidates(facts: DeviceFacts, format: Format, routed: bool) -> list[str]:
    return []


def record(recording: Recording, product: Product, pieces: Mapping[Piece, str | None]) -> None:
    raise NotImplementedError
