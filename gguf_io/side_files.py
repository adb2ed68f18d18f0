"""Telling a model from the GGUF files that are published beside it, with the same quantizations in their names.

One name is often not enough: `m-MTP-Q8_0.gguf` is a drafter beside `m-Q8_0.gguf`, and a whole model in a repository
where every name has that word. So names are scored, and compared with each other.
"""

import re
from collections.abc import Collection

from gguf_io import quantizations

_NEVER_A_MODEL = re.compile(r"mmproj|ggml-vocab", re.IGNORECASE)
_IMATRIX = re.compile(r"imatrix", re.IGNORECASE)
_UNDER_8_BITS = re.compile(r"[IT]?Q[1-6]|(MX|NV)FP4")

_DRAFTERS = r"mtp|nextn|draft(?:er)?s?|eagle\d?|dflash\d?|dspark|medusa|speculator|assistant"
_ADAPTERS = r"q?loras?|adapters?|cvector|control[-_]?vectors?"
_OTHER_NETWORKS = r"vision|visual|projector|clip|encoder|vocoder|vae|tokenizer"
_SIDE_WORD = re.compile(rf"(?<![a-z0-9])(?:{_DRAFTERS}|{_ADAPTERS}|{_OTHER_NETWORKS})(?![a-z0-9])", re.IGNORECASE)


def is_never_a_model(name: str) -> bool:
    """Whether the file is a projector, a bare vocabulary or an importance matrix."""
    if _NEVER_A_MODEL.search(name):
        return True
    # A model that was quantized with an importance matrix may say so in its name.
    return bool(_IMATRIX.search(name)) and not _UNDER_8_BITS.match(quantizations.type_of(name))


def without_side_files(names: Collection[str]) -> list[str]:
    """Those of a repository's GGUF files that look least like side files. In a drafter's repository, the drafters."""
    scores = {name: _score(name) for name in names if not is_never_a_model(name)}
    lowest = min(scores.values(), default=0)
    return [name for name, score in scores.items() if score == lowest]


def is_surely_the_model(name: str, repo: str) -> bool:
    """Judge a file whose neighbours are not known: it may have only as many telling words as its repository has."""
    return not is_never_a_model(name) and _score(name) <= _score(repo.partition("/")[2])


def _score(name: str) -> int:
    """Count the words that tell of a side file. One that starts the name of a file or folder counts twice."""
    leading = [part for part in name.split("/") if _SIDE_WORD.match(part)]
    return len(_SIDE_WORD.findall(name)) + len(leading)
