"""Notices tell the user what was chosen for them, or what was left out."""

import logging


def note(text: str) -> None:
    """Log a notice. It is not a Python warning, since the caller did nothing wrong and may treat those as errors."""
    logging.getLogger("syclama").warning("note: %s", text)
