"""Tells a model from the auxiliary GGUF files that are published beside it, such as draft models and projectors.

These have the same quantizations in their names, and one name is often not enough: `m-MTP-Q8_0.gguf` is a draft model
beside `m-Q8_0.gguf`, but the main model in a repository where every name has "MTP". So names are scored, and compared
with each other.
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
_AUXILIARY_WORD = re.compile(rf"(?<![a-z0-9])(?:{_DRAFTERS}|{_ADAPTERS}|{_OTHER_NETWORKS})(?![a-z0-9])", re.IGNORECASE)


def is_projector(name: str) -> bool:
    return "mmproj" in name.lower()


def is_never_a_model(name: str) -> bool:
    """Return whether the file is a projector, a bare vocabulary or an importance matrix."""
    if _NEVER_A_MODEL.search(name):
        return True
    # A model that was quantized with an importance matrix may say so in its name.
    return bool(_IMATRIX.search(name)) and not _UNDER_8_BITS.match(quantizations.type_of(name))


def without_auxiliary_files(names: Collection[str]) -> list[str]:
    """Return the GGUF files of a repository that look least auxiliary. A repository of draft models keeps those."""
    scores = {name: _auxiliary_score(name) for name in names if not is_never_a_model(name)}
    lowest = min(scores.values(), default=0)
    return [name for name, score in scores.items() if score == lowest]


def is_main_model(name: str, repo: str) -> bool:
    """Judge a file whose neighbours are not known: its name must look no more auxiliary than its repository's."""
    repo_name = repo.partition("/")[2]
    return not is_never_a_model(name) and _auxiliary_score(name) <= _auxiliary_score(repo_name)


def _auxiliary_score(name: str) -> int:
    """Count the words that suggest an auxiliary file. One that starts the name of a file or folder counts twice."""
    leading = [part for part in name.split("/") if _AUXILIARY_WORD.match(part)]
    return len(_AUXILIARY_WORD.findall(name)) + len(leading)
