"""Loads and validates `tokenizer.json`, the file in which the `tokenizers` library describes a tokenizer."""

import json
import reprlib
from pathlib import Path
from typing import Any

from gguf_io.conversion.json_config import JsonConfig
from gguf_io.errors import FileError

Json = dict[str, Any]


def load_tokenizer_json(path: Path) -> Json:
    """Return the file as the library understands it: validated, in its current spelling, with defaults filled in."""
    import tokenizers

    definition = JsonConfig.load(path)
    _check_model(definition.section("model"))
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(definition.values))
        return json.loads(tokenizer.to_str())
    except Exception as error:  # The library raises no narrower class.
        raise FileError(f"{path}: not a valid tokenizer: {error}") from error


def pipeline_steps(stage: Json | None, key: str) -> list[Json]:
    """Flatten a normalizer, pre-tokenizer or post-processor to its steps. A "Sequence" lists them under `key`."""
    if stage is None:
        return []
    if stage["type"] == "Sequence":
        return [step for part in stage[key] for step in pipeline_steps(part, key)]
    return [stage]


def _check_model(model: JsonConfig) -> None:
    """Check that the tokenizer's "model" section is WordPiece, or a BPE that GGUF can describe."""
    implied_type = "WordPiece" if "max_input_chars_per_word" in model.values else "BPE"
    model_type = model.get("type", str, implied_type)
    if model_type == "WordPiece":
        return
    if model_type != "BPE":
        raise model.error(f"the tokenizer is {model_type}, and only BPE and WordPiece convert")
    if model.get("continuing_subword_prefix", str, "") or model.get("end_of_word_suffix", str, ""):
        raise model.error("the tokenizer marks the starts or ends of words, which GGUF cannot describe")
    # The library panics, rather than raises, on some merges whose result is not a token.
    vocab = model.get("vocab", dict, {})
    for merge in model.get("merges", list, []):
        pair = merge.split(" ") if isinstance(merge, str) else merge
        match pair:
            case [str(left), str(right)] if left + right in vocab:
                continue
        raise model.error(f"not a valid tokenizer: the merge {reprlib.repr(merge)} makes no token")
    if not model.values.get("merges"):
        raise model.error("the tokenizer has no merges, and only BPE converts")
