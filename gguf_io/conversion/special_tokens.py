"""Finds a checkpoint's special tokens, such as BOS and EOS, and its chat templates, and returns them as GGUF keys."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from gguf_io.conversion.json_config import JsonConfig, read_text, valid_unicode
from gguf_io.conversion.tokenizer_json import Json, pipeline_steps

# This maps the name that `transformers` has for a special token to GGUF's.
_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}


def special_token_keys(
    folder: Path, config: JsonConfig, tokenizer_config: JsonConfig, definition: Json, tokens: list[str]
) -> dict[str, Any]:
    """Return keys such as `bos_token_id`, without the prefix `tokenizer.ggml.`.

    `config` is config.json, `definition` is tokenizer.json, and `tokens` has the text of each token id.
    """
    ids = {text: token_id for token_id, text in enumerate(tokens)}
    named_tokens = JsonConfig.load(folder / "special_tokens_map.json", optional=True).values | tokenizer_config.values
    generation_config = JsonConfig.load(folder / "generation_config.json", optional=True)

    def ids_with_role(role: str) -> list[int]:
        """Return each valid id that some file gives this role, starting with the tokenizer's own."""
        entry = named_tokens.get(f"{role}_token")
        text = entry.get("content") if isinstance(entry, dict) else entry
        found = [ids.get(text)] if isinstance(text, str) else []
        for source in (config, generation_config):
            value = source.values.get(f"{role}_token_id")
            found += value if isinstance(value, list) else [value]
        valid = [token_id for token_id in found if type(token_id) is int and 0 <= token_id < len(tokens)]
        return list(dict.fromkeys(valid))

    keys: dict[str, Any] = {}
    for role, gguf_role in _ROLES.items():
        if role_ids := ids_with_role(role):
            keys[f"{gguf_role}_token_id"] = role_ids[0]
    suppressed = [token for token in generation_config.get("suppress_tokens", list, []) if token in range(len(tokens))]
    if suppressed:
        keys["suppress_tokens"] = np.array(suppressed, np.int32)
    # A model may stop at several tokens, and GGUF has two more keys for them.
    keys.update(zip(("eot_token_id", "eom_token_id"), ids_with_role("eos")[1:], strict=False))

    leading = _token_added_at(definition, 0)
    trailing = _token_added_at(definition, -1)
    # An embedding model may read its result at the trailing token.
    if trailing in ids and (folder / "1_Pooling").exists():
        keys["eos_token_id"] = ids[trailing]
        keys["add_eos_token"] = True
    if leading in ids:
        keys["bos_token_id"] = ids[leading]
    keys["add_bos_token"] = "bos_token_id" in keys and tokenizer_config.get("add_bos_token", bool, leading in ids)
    return keys


def chat_template_metadata(folder: Path, tokenizer_config: JsonConfig) -> dict[str, Any]:
    """Return the default chat template and any named ones, under their full keys."""
    path = folder / "chat_template.jinja"
    # An older multimodal checkpoint has its processor's template, which knows of images, in a JSON file of its own.
    processor_config = JsonConfig.load(folder / "chat_template.json", optional=True)
    config = processor_config if processor_config.values.get("chat_template") else tokenizer_config
    entries = read_text(path) if path.exists() else (config.values.get("chat_template") or [])
    if not isinstance(entries, list):
        entries = [{"name": "default", "template": entries}]
    templates = {}
    for entry in entries:
        match entry:
            case {"name": str(name), "template": str(template)}:
                templates[re.sub(r"\W", "_", name, flags=re.ASCII)] = valid_unicode(template)
            case _:
                raise config.error("chat_template should be a string, or a list of names and templates")

    keys: dict[str, Any] = {}
    if "default" in templates:
        keys["tokenizer.chat_template"] = templates.pop("default")
    if templates:
        keys["tokenizer.chat_templates"] = list(templates)
    for name, template in templates.items():
        keys[f"tokenizer.chat_template.{name}"] = template
    return keys


def _token_added_at(definition: Json, position: int) -> str:
    """Return the token that the tokenizer adds first (0) or last (-1) to every text, or an empty string."""
    for step in pipeline_steps(definition["post_processor"], "processors"):
        match step:
            case {"type": "TemplateProcessing", "single": [_, *_] as parts} if "SpecialToken" in parts[position]:
                return parts[position]["SpecialToken"]["id"]
    return ""
