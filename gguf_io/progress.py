"""Defines the callback through which downloads and conversions report their progress."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]
"""The arguments are a description of the work, the bytes done so far, and the bytes in all."""
