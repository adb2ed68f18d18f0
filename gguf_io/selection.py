"""Chooses a GGUF file among a repository's files, by name alone.

A "selector" is what follows the colon in `OWNER/MODEL:SELECTOR`: a quantization such as Q8_0, a file's name, or an
empty string for the default. `files` are paths within the repository. A model that is split into parts is identified
by the path of its first part. An "auxiliary" file is a GGUF file that is not the model, such as a draft model.
"""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from gguf_io import quantizations
from gguf_io.auxiliary import is_projector, without_auxiliary_files
from gguf_io.parts import model_stem, part_names

# As in llama.cpp and Ollama, this selector means the same as none.
LATEST = "latest"
# A projector that lacks the model's own type has the first of these. As in llama.cpp, the size is near the model's.
_FLOAT_TYPES = ("F16", "BF16", "F32")
_PROJECTOR_TYPES_OF_FLOAT_MODELS = (*_FLOAT_TYPES, "Q8_0")
_PROJECTOR_TYPES_OF_QUANTIZED_MODELS = ("Q8_0", *_FLOAT_TYPES)


def first_parts(files: Collection[str]) -> list[str]:
    """Return one name for each GGUF file or set of parts, auxiliary files included."""
    return sorted({part_names(name)[0] for name in files if name.endswith(".gguf")})


def missing_parts(model: str, files: Collection[str]) -> list[str]:
    return [name for name in part_names(model) if name not in files]


def complete_models(files: Collection[str]) -> list[str]:
    """Return the models that have all their parts, without auxiliary files."""
    return [model for model in without_auxiliary_files(first_parts(files)) if not missing_parts(model, files)]


def select(files: Collection[str], selector: str) -> str | None:
    """Return the file that a selector means, if there is one. Only its own name can select an auxiliary file."""
    if not selector:
        return _nearest_to_default(complete_models(files))
    candidates = files_named(files, selector)
    if is_file_selector(selector):
        return candidates[0] if len(candidates) == 1 else None
    models = without_auxiliary_files(first_parts(files))
    # A draft model may be called just `MTP/Q8_0.gguf`, and `:Q8_0` must not select it.
    if not candidates or is_quantization_selector(selector):
        candidates = [model for model in models if _has_word(model, selector)]

    def rank(model: str) -> tuple[int, ...]:
        is_auxiliary = model not in models
        # Q4_K_M selects UD-Q4_K_M only where there is no plain one.
        is_inexact = not matches_exactly(selector, model)
        is_incomplete = bool(missing_parts(model, files))
        return is_auxiliary, is_inexact, is_incomplete, *_tie_breakers(model)

    return min(candidates, key=rank, default=None)


def select_projector(files: Collection[str], model: str) -> str | None:
    """Return the projector for a model, if there is any. A repository may have several types, and several models."""
    model_type = quantizations.type_of(model)
    types: tuple[str, ...] = (model_type, *_PROJECTOR_TYPES_OF_FLOAT_MODELS)
    if model_type not in _FLOAT_TYPES:
        types = _PROJECTOR_TYPES_OF_QUANTIZED_MODELS
    model_words = _words(model)
    model_folders = list(PurePosixPath(model).parents)

    def rank(projector: str) -> tuple[int, ...]:
        folder = PurePosixPath(projector).parent
        distance = model_folders.index(folder) if folder in model_folders else len(model_folders)
        # A word that the model's name lacks, such as another size, suggests another model.
        words = _words(projector) - {"mmproj", "model"}
        projector_type = quantizations.type_of(projector)
        type_rank = types.index(projector_type) if projector_type in types else len(types)
        return distance, len(words - model_words), -len(words & model_words), type_rank

    projectors = [name for name in first_parts(files) if is_projector(name) and not missing_parts(name, files)]
    return min(projectors, key=rank, default=None)


def _words(name: str) -> set[str]:
    """Return the words of a file's name, without its quantization."""
    stem = _stem_without_folder(name).replace(quantizations.label_of(name), "")
    return set(re.findall(r"[a-z0-9]+", stem.lower()))


def is_file_selector(selector: str) -> bool:
    return "/" in selector or selector.lower().endswith(".gguf")


def is_quantization_selector(selector: str) -> bool:
    """Return whether a selector is just a quantization. The empty selector is, since it stands for the default."""
    return quantizations.label_of(selector) == selector


def files_named(files: Collection[str], selector: str) -> list[str]:
    """Return the files that fit a name best. It may lack `.gguf`, the part number or the folder, or differ in case."""
    candidates = first_parts(files)
    first_part = part_names(selector.removesuffix(".gguf") + ".gguf")[0]
    stem = model_stem(first_part.lower())
    return (
        [name for name in candidates if name == first_part]
        or [name for name in candidates if model_stem(name).lower() == stem]
        or [name for name in candidates if _stem_without_folder(name).lower() == stem]
    )


def matches_exactly(selector: str, model: str) -> bool:
    """Return whether a selector is the model's whole quantization label, or its name."""
    return selector.lower() in (spelling.lower() for spelling in _exact_selectors(model))


def shortest_selector(model: str, files: Collection[str]) -> str:
    """Return the shortest selector that selects this model among `files`."""
    return next((selector for selector in _exact_selectors(model) if select(files, selector) == model), model)


def _exact_selectors(model: str) -> list[str]:
    """Return the selectors that name a model exactly, from the shortest to the longest."""
    selectors = [
        quantizations.label_of(model),
        _stem_without_folder(model),
        model_stem(model),
        model.removesuffix(".gguf"),
    ]
    return [selector for selector in selectors if selector]


def _has_word(model: str, word: str) -> bool:
    """Return whether `word` is a whole word of the path: Q4_0 is not Q4_0_4_4, and F16 is not BF16."""
    if word.upper() in (quantizations.label_of(model).upper(), quantizations.type_of(model)):
        return True
    return re.search(rf"(^|[-./]){re.escape(word)}([-./]|$)", model_stem(model), re.IGNORECASE) is not None


def _nearest_to_default(models: list[str]) -> str | None:
    def rank(model: str) -> tuple[int, ...]:
        is_unsloth_mix = quantizations.label_of(model).upper().startswith("UD-")
        return quantizations.distance_from_default(model), is_unsloth_mix, *_tie_breakers(model)

    nearest = min(models, key=rank, default=None)
    # Q4_0 is the size of Q4_K_M but loses more, so Q8_0 goes before it, as in llama.cpp.
    if nearest and quantizations.type_of(nearest) == "Q4_0":
        eight_bit = [model for model in models if quantizations.type_of(model) == "Q8_0"]
        return min(eight_bit, key=rank, default=nearest)
    return nearest


def _stem_without_folder(model: str) -> str:
    return PurePosixPath(model_stem(model)).name


def _tie_breakers(model: str) -> tuple[bool, int]:
    """Among equals, a single file goes before a split one, and a short name before one that adds a variant's words."""
    is_split = len(part_names(model)) > 1
    return is_split, len(_stem_without_folder(model))
