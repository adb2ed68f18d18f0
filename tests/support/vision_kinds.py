"""Finds a small random model for each kind of projector, for the tests that cover all kinds."""

_FAMILIES = {"qwen3vl_merger": "qwen3vl"}


def family_of(kind):
    """Return the kind's name in `VISION_FAMILIES`, which is usually its own."""
    return _FAMILIES.get(kind, kind)
