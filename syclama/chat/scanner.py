"""Finding markers in text that arrives in pieces."""

from collections.abc import Collection


class MarkerScanner:
    """Holds back the end of the text for as long as it might be the start of a marker."""

    def __init__(self) -> None:
        self.held = ""

    def push(self, text: str, markers: Collection[str]) -> tuple[str, str | None]:
        """The text that is sure to precede any marker, and the marker if one came. What follows it stays held."""
        held = self.held + text
        if found := [(held.index(marker), marker) for marker in markers if marker in held]:
            start, marker = min(found, key=lambda place: (place[0], -len(place[1])))
            self.held = held[start + len(marker) :]
            return held[:start], marker
        starts = range(max(0, len(held) - max(map(len, markers), default=0)), len(held))
        start = next((at for at in starts if any(marker.startswith(held[at:]) for marker in markers)), len(held))
        self.held = held[start:]
        return held[:start], None

    def flush(self) -> str:
        held, self.held = self.held, ""
        return held
