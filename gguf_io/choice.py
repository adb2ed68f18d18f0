"""Choosing a model among a repository's files. A selector is what follows the colon in `OWNER/MODEL:SELECTOR`."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from gguf_io import quantizations
from gguf_io.parts import model_stem, part_names
from gguf_io.side_files import without_side_files


def first_parts(files: Collection[str]) -> list[str]:
    """The name that stands for each GGUF file, side files included: its own, or that of its first part."""
    return sorted({part_names(name)[0] for name in files if name.endswith(".gguf")})


def missing_parts(model: str, files: Collection[str]) -> list[str]:
    return [name for name in part_names(model) if name not in files]


def whole_models(files: Collection[str]) -> list[str]:
    """The models that have all their parts, without side files."""
    return [model for model in without_side_files(first_parts(files)) if not missing_parts(model, files)]


def choose(files: Collection[str], selector: str) -> str | None:
    """The file that a selector means. Only a file's own name can select a side file."""
    if not selector:
        return _nearest_to_default(whole_models(files))
    named = files_named(files, selector)
    if names_a_file(selector):
        return named[0] if len(named) == 1 else None
    models = without_side_files(first_parts(files))
    # A drafter may be called just `MTP/Q8_0.gguf`, and that must not answer to `:Q8_0`.
    if not named or quantizations.label_of(selector) == selector:
        named = [model for model in models if _has_word(model, selector)]

    def rank(model: str) -> tuple[int, ...]:
        # Q4_K_M selects UD-Q4_K_M only where there is no plain one.
        is_inexact = not names_exactly(selector, model)
        return model not in models, is_inexact, bool(missing_parts(model, files)), *_plainness(model)

    return min(named, key=rank, default=None)


def names_a_file(selector: str) -> bool:
    return "/" in selector or selector.lower().endswith(".gguf")


def files_named(files: Collection[str], selector: str) -> list[str]:
    """The files that fit a name best. It may lack `.gguf`, the part's number or the folder, or differ in case."""
    candidates = first_parts(files)
    wanted = part_names(selector.removesuffix(".gguf") + ".gguf")[0]
    stem = model_stem(wanted.lower())
    return (
        [name for name in candidates if name == wanted]
        or [name for name in candidates if model_stem(name).lower() == stem]
        or [name for name in candidates if _short_name(name).lower() == stem]
    )


def names_exactly(selector: str, model: str) -> bool:
    return selector.lower() in (spelling.lower() for spelling in _spellings(model))


def selector_of(model: str, files: Collection[str]) -> str:
    """The shortest selector that gets this file."""
    return next((spelling for spelling in _spellings(model) if choose(files, spelling) == model), model)


def _spellings(model: str) -> list[str]:
    spellings = [quantizations.label_of(model), _short_name(model), model_stem(model), model.removesuffix(".gguf")]
    return [spelling for spelling in spellings if spelling]


def _has_word(model: str, word: str) -> bool:
    """Whether `word` is a whole word of the path: Q4_0 is not Q4_0_4_4, and F16 is not BF16."""
    if word.upper() in (quantizations.label_of(model).upper(), quantizations.type_of(model)):
        return True
    return re.search(rf"(^|[-./]){re.escape(word)}([-./]|$)", model_stem(model), re.IGNORECASE) is not None


def _nearest_to_default(models: list[str]) -> str | None:
    def rank(model: str) -> tuple[int, ...]:
        is_unsloth_mix = quantizations.label_of(model).upper().startswith("UD-")
        return quantizations.distance_from_default(model), is_unsloth_mix, *_plainness(model)

    nearest = min(models, key=rank, default=None)
    # Q4_0 is the size of Q4_K_M but loses more, so Q8_0 goes before it, as in llama.cpp.
    if nearest and quantizations.type_of(nearest) == "Q4_0":
        eight_bit = [model for model in models if quantizations.type_of(model) == "Q8_0"]
        return min(eight_bit, key=rank, default=nearest)
    return nearest


def _short_name(model: str) -> str:
    return PurePosixPath(model_stem(model)).name


def _plainness(model: str) -> tuple[bool, int]:
    """Among equals, a single file goes before a split one, and a short name before one that adds a variant's words."""
    is_split = len(part_names(model)) > 1
    return is_split, len(_short_name(model))
