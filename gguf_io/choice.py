"""Choosing a model among a repository's files, by the quantization in their names."""

import re
from collections.abc import Collection, Sequence
from pathlib import PurePosixPath

from gguf_io.parts import model_stem, part_names

# Vision projectors and the heads that draft tokens are published beside a model, with the same quantizations.
_COMPANION = re.compile(r"mmproj|(^|/)(mtp|dflash|eagle3|dspark)-[^/]*$", re.IGNORECASE)
_QUANT = re.compile(r"(?<![^-.])(?:UD-)?(?:[IT]?Q\d|B?F16|F32|(?:MX|NV)?FP\d)\w*", re.IGNORECASE)


def list_models(files: Collection[str]) -> list[str]:
    """The file that stands for each model: its only one, or the first of its parts."""
    names = {part_names(name)[0] for name in files if name.endswith(".gguf") and not _COMPANION.search(name)}
    return sorted(names)


def missing_parts(model: str, files: Collection[str]) -> list[str]:
    return [name for name in part_names(model) if name not in files]


def quant_of(model: str) -> str:
    """What to put after the colon to get this model."""
    stem = PurePosixPath(model_stem(model)).name
    return [stem, *_QUANT.findall(stem)][-1]


def names_exactly(quant: str, model: str) -> bool:
    return quant.lower() in (quant_of(model).lower(), PurePosixPath(model_stem(model)).name.lower())


def choose_named(files: Collection[str], quant: str) -> str | None:
    """The model that has `quant` as a whole word of its name: Q4_0 is not Q4_0_4_4, and F16 is not BF16."""
    pattern = re.compile(rf"(^|[-./]){re.escape(quant)}([-.]|$)", re.IGNORECASE)

    def rank(model: str) -> tuple[bool, ...]:
        # Q4_K_M names UD-Q4_K_M only where there is no plain one.
        return not names_exactly(quant, model), bool(missing_parts(model, files)), _is_split(model)

    return min((model for model in list_models(files) if pattern.search(model_stem(model))), key=rank, default=None)


def choose_preferred(files: Collection[str], prefer: Sequence[str]) -> str | None:
    """The first quantization in `prefer` that is there, and failing that the first model; single files go first."""
    models = [model for model in list_models(files) if not missing_parts(model, files)]
    patterns = [re.compile(rf"(?<![a-z0-9]){re.escape(quant)}[.-]", re.IGNORECASE) for quant in prefer]
    for split in (False, True):
        for pattern in patterns:
            if match := next((model for model in models if _is_split(model) == split and pattern.search(model)), None):
                return match
    # An importance matrix is stored as GGUF too, though a model's name may also mention one.
    return min(models, key=lambda model: ("imatrix" in model.lower(), _is_split(model)), default=None)


def _is_split(model: str) -> bool:
    return len(part_names(model)) > 1
