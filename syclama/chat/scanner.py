"""Finds markers, such as stop strings, in text that arrives in pieces."""

from collections.abc import Collection


class MarkerScanner:
    """Passes text on, but keeps its end in `held` for as long as that might be the start of a marker."""

    def __init__(self) -> None:
        self.held = ""

    def push(self, text: str, markers: Collection[str]) -> tuple[str, str | None]:
        """Add text. Return what surely comes before any marker, and the marker if one has appeared.

        The earliest marker wins, and the longest of those that start together. The text after it stays in `held`.
        """
        text = self.held + text
        found = [marker for marker in markers if marker in text]
        if found:
            marker = min(found, key=lambda candidate: (text.index(candidate), -len(candidate)))
            start = text.index(marker)
            self.held = text[start + len(marker) :]
            return text[:start], marker
        start = _start_of_partial_marker(text, markers)
        self.held = text[start:]
        return text[:start], None

    def flush(self) -> str:
        """Return the text that was held back, once no more will come."""
        text = self.held
        self.held = ""
        return text


def _start_of_partial_marker(text: str, markers: Collection[str]) -> int:
    """Return the index of the longest ending of `text` that starts a marker, or the text's length if there is none."""
    longest = max(map(len, markers), default=0)
    for start in range(max(0, len(text) - longest), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)
