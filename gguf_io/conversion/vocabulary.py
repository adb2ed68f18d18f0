"""From `tokenizer.json` and the files beside it to the `tokenizer.*` keys of a GGUF file."""

import json
import re
import reprlib
from pathlib import Path
from typing import Any

import numpy as np

from gguf_io.conversion.json_config import JsonConfig, read_text
from gguf_io.errors import FileError
from gguf_io.header import MAX_COUNT
from gguf_io.layout import TokenType
from gguf_io.pretokenizers import EACH_DIGIT, GPT2_WORDS, PRE_TOKENIZERS

_OTHER_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "tokenizer_config.json")
_SPECIAL_ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# llama.cpp takes these for control tokens even when the checkpoint does not say so.
_LOOKS_LIKE_CONTROL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
# Gemma 4 frames reasoning and tool calls with these, so generated text has to show them.
_GEMMA4_SHOWN_TOKENS = frozenset(
    ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')
)

Component = dict[str, Any]


def vocabulary_metadata(folder: Path, config: JsonConfig, n_vocab: int) -> dict[str, Any]:
    path = folder / "tokenizer.json"
    if not path.exists():
        if any((folder / name).exists() for name in _OTHER_TOKENIZER_FILES):
            raise FileError(f"{path}: no such file; `transformers` writes it when it saves this model's tokenizer")
        return {"tokenizer.ggml.model": "none"}
    if n_vocab > MAX_COUNT:
        raise config.fault(f"vocab_size is {n_vocab}, and at most {MAX_COUNT} tokens are supported")

    definition = _load_definition(path)
    options = JsonConfig.load(folder / "tokenizer_config.json", optional=True)
    tokens, types = _tokens(path, definition, options, n_vocab)
    special = _special_token_keys(folder, config, options, definition, tokens)
    if definition["model"]["type"] == "WordPiece":
        keys = _wordpiece_keys(path, definition, tokens, types)
    elif not definition["model"]["byte_fallback"]:
        keys = _byte_level_keys(path, definition)
    # Gemma 4's tokenizer.json is laid out as Gemma 3's is, so only the model tells them apart.
    elif config.get("model_type", str, "").startswith("gemma4"):
        keys = _gemma4_keys(path, definition, tokens, types)
        special["add_bos_token"] = "bos_token_id" in special
    else:
        keys = _sentencepiece_keys(path, definition, tokens, types)
    keys = special | keys | {"tokens": tokens, "token_type": np.array(types, np.int32)}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _chat_templates(folder, options)


def _load_definition(path: Path) -> Component:
    """The file as the `tokenizers` library understands it: validated, in today's spelling, defaults filled in."""
    import tokenizers

    definition = JsonConfig.load(path)
    _check_model(definition.section("model"))
    try:
        return json.loads(tokenizers.Tokenizer.from_str(json.dumps(definition.values)).to_str())
    except Exception as error:  # The library raises no narrower class.
        raise FileError(f"{path}: not a valid tokenizer: {error}") from error


def _check_model(model: JsonConfig) -> None:
    kind = model.get("type", str, "WordPiece" if "max_input_chars_per_word" in model.values else "BPE")
    if kind == "WordPiece":
        return
    if kind != "BPE":
        raise model.fault(f"the tokenizer is {kind}, and only BPE and WordPiece convert")
    if model.get("continuing_subword_prefix", str, "") or model.get("end_of_word_suffix", str, ""):
        raise model.fault("the tokenizer marks the starts or ends of words, which GGUF cannot describe")
    # The library panics, rather than raises, on some merges whose result is not a token.
    vocab = model.get("vocab", dict, {})
    for merge in model.get("merges", list, []):
        match merge.split(" ") if isinstance(merge, str) else merge:
            case [str(left), str(right)] if left + right in vocab:
                continue
        raise model.fault(f"not a valid tokenizer: the merge {reprlib.repr(merge)} makes no token")
    if not model.values.get("merges"):
        raise model.fault("the tokenizer has no merges, and only BPE converts")


def _steps(component: Component | None, key: str) -> list[Component]:
    if component is None:
        return []
    if component["type"] == "Sequence":
        return [step for part in component[key] for step in _steps(part, key)]
    return [component]


def _tokens(path: Path, definition: Component, options: JsonConfig, n_vocab: int) -> tuple[list[str], list[TokenType]]:
    known = {index: (text, TokenType.NORMAL) for text, index in definition["model"]["vocab"].items()}
    for index, text, is_special in _added_tokens(definition, options):
        # Gemma 3's text-only models keep the image token in their tokenizer, and have no embedding for it.
        if index < n_vocab or not is_special:
            is_control = is_special or _LOOKS_LIKE_CONTROL.fullmatch(text)
            known[index] = (text, TokenType.CONTROL if is_control else TokenType.USER_DEFINED)
    if max(known, default=0) >= n_vocab:
        raise FileError(f"{path}: it has a token with id {max(known)}, and the model has only {n_vocab} embeddings")
    entries = [known.get(index) or (f"[PAD{index}]", TokenType.UNUSED) for index in range(n_vocab)]
    return [text for text, _ in entries], [token_type for _, token_type in entries]


def _added_tokens(definition: Component, options: JsonConfig) -> list[tuple[int, str, bool]]:
    """Each one's id and text, and whether it is special. `transformers` also adds those that only the options list."""
    added = [(token["id"], token["content"], token["special"]) for token in definition["added_tokens"]]
    taken = definition["model"]["vocab"] | {text: index for index, text, _ in added}
    taken_ids = set(taken.values())
    for key, token in options.get("added_tokens_decoder", dict, {}).items():
        match token:
            case {"content": str(text)} if re.fullmatch(r"[0-9]{1,9}", key):
                if text not in taken and int(key) not in taken_ids:
                    added.append((int(key), text.encode(errors="replace").decode(), token.get("special") is True))
            case _:
                raise options.fault("added_tokens_decoder should map ids to tokens")
    return added


def _byte_level_keys(path: Path, definition: Component) -> dict[str, Any]:
    model = definition["model"]
    normalizers = {step["type"] for step in _steps(definition["normalizer"], "normalizers")}
    patterns = _split_patterns(definition)
    name = next((name for name, pre in PRE_TOKENIZERS.items() if pre.patterns == patterns), None)
    # gpt-oss asks for whole words and others with its pattern do not; GGUF has one name for both.
    if name and name != "gpt-4o" and PRE_TOKENIZERS[name].ignore_merges != model["ignore_merges"]:
        name = None
    if name is None or normalizers - {"NFC"}:
        raise FileError(f"{path}: the pre-tokenizer is not one of those that convert: {', '.join(PRE_TOKENIZERS)}")
    merges = [" ".join(pair) for pair in model["merges"]]
    return {"model": "gpt2", "pre": name, "merges": merges, "normalizer.nfc": "NFC" in normalizers}


def _split_patterns(definition: Component) -> tuple[str, ...] | None:
    """The regular expressions that a byte-level pre-tokenizer applies, or None if it does anything else."""
    patterns = []
    for step in _steps(definition["pre_tokenizer"], "pretokenizers"):
        match step:
            case {"type": "Digits", "individual_digits": True}:
                patterns.append(EACH_DIGIT)
            case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
                patterns.append(pattern)
            case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": splits_words}:
                return (*patterns, GPT2_WORDS) if splits_words else tuple(patterns)
            case _:
                break
    return None


def _sentencepiece_keys(path: Path, definition: Component, tokens: list[str], types: list[TokenType]) -> dict[str, Any]:
    model = definition["model"]
    for index, text in enumerate(tokens):
        if _BYTE_TOKEN.fullmatch(text):
            types[index] = TokenType.BYTE
        elif text == model["unk_token"]:
            types[index] = TokenType.UNKNOWN
        elif types[index] == TokenType.USER_DEFINED:
            # These are looked for before spaces are marked. Gemma's runs of spaces are among them.
            tokens[index] = text.replace("▁", " ")
    # SentencePiece merges the pair whose result scores highest, so an earlier merge becomes a higher score.
    ranks: dict[str, int] = {}
    for left, right in model["merges"]:
        ranks.setdefault(left + right, len(ranks))
    scores = np.array([-ranks.get(text, len(ranks)) for text in tokens], np.float32)
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": _adds_space(path, definition)}


def _gemma4_keys(path: Path, definition: Component, tokens: list[str], types: list[TokenType]) -> dict[str, Any]:
    if _adds_space(path, definition):
        raise FileError(f"{path}: the tokenizer puts a space before the text, which a Gemma 4 vocabulary cannot")
    for index, text in enumerate(tokens):
        if _BYTE_TOKEN.fullmatch(text):
            types[index] = TokenType.BYTE
        elif text in _GEMMA4_SHOWN_TOKENS:
            types[index] = TokenType.USER_DEFINED
    merges = [" ".join(pair) for pair in definition["model"]["merges"]]
    return {"model": "gemma4", "merges": merges, "add_space_prefix": False}


def _wordpiece_keys(path: Path, definition: Component, tokens: list[str], types: list[TokenType]) -> dict[str, Any]:
    ids, model = {text: index for index, text in enumerate(tokens)}, definition["model"]
    roles = {"bos": "[CLS]", "eos": "[SEP]", "seperator": "[SEP]", "unknown": model["unk_token"]}
    match definition["normalizer"], definition["pre_tokenizer"], model["continuing_subword_prefix"]:
        case {"type": "BertNormalizer", "handle_chinese_chars": True} as cleaning, {
            "type": "BertPreTokenizer"
        }, "##" if ids.keys() >= set(roles.values()):
            lowercase, strips = cleaning["lowercase"], cleaning["strip_accents"]
        case _:
            raise FileError(f"{path}: this WordPiece tokenizer is not BERT's, which is the one that converts")
    for index, text in enumerate(tokens):
        if types[index] == TokenType.NORMAL:
            tokens[index] = text[2:] if text.startswith("##") else f"▁{text}"
    keys = {"normalizer.lowercase": lowercase, "normalizer.strip_accents": lowercase if strips is None else strips}
    keys |= {f"{role}_token_id": ids[text] for role, text in roles.items()}
    return keys | {"model": "bert", "pre": "default", "add_bos_token": True}


def _adds_space(path: Path, definition: Component) -> bool:
    steps = _steps(definition["normalizer"], "normalizers") + _steps(definition["pre_tokenizer"], "pretokenizers")
    match steps:
        # Gemma splits at spaces after it has replaced them all, which does nothing.
        case [*earlier, {"type": "Split", "pattern": {"String": " "}, "invert": False}]:
            steps = earlier
    match steps:
        case [{"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}]:
            return scheme != "never"
        case [*prefix, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]:
            if prefix in ([], [{"type": "Prepend", "prepend": "▁"}]):
                return bool(prefix)
    raise FileError(f"{path}: the tokenizer prepares text in a way that a SentencePiece vocabulary cannot describe")


def _special_token_keys(
    folder: Path, config: JsonConfig, options: JsonConfig, definition: Component, tokens: list[str]
) -> dict[str, Any]:
    ids = {text: index for index, text in enumerate(tokens)}
    names = JsonConfig.load(folder / "special_tokens_map.json", optional=True).values | options.values
    generation = JsonConfig.load(folder / "generation_config.json", optional=True)

    def candidates(role: str) -> list[int]:
        name = names.get(f"{role}_token")
        text = name.get("content") if isinstance(name, dict) else name
        found = [ids.get(text)] if isinstance(text, str) else []
        for settings in (config, generation):
            value = settings.values.get(f"{role}_token_id")
            found += value if isinstance(value, list) else [value]
        return list(dict.fromkeys(index for index in found if type(index) is int and 0 <= index < len(tokens)))

    keys: dict[str, Any] = {}
    for role, key in _SPECIAL_ROLES.items():
        if found := candidates(role):
            keys[f"{key}_token_id"] = found[0]
    if suppressed := [token for token in generation.get("suppress_tokens", list, []) if token in range(len(tokens))]:
        keys["suppress_tokens"] = np.array(suppressed, np.int32)
    # A model may stop at several tokens, and GGUF has two more keys for them.
    keys.update(zip(("eot_token_id", "eom_token_id"), candidates("eos")[1:], strict=False))

    leading, trailing = _framing_token(definition, 0), _framing_token(definition, -1)
    if trailing in ids and (folder / "1_Pooling").exists():  # an embedding model reads its result there
        keys |= {"eos_token_id": ids[trailing], "add_eos_token": True}
    if leading in ids:
        keys["bos_token_id"] = ids[leading]
    keys["add_bos_token"] = "bos_token_id" in keys and options.get("add_bos_token", bool, leading in ids)
    return keys


def _framing_token(definition: Component, end: int) -> str:
    """The token that the tokenizer puts at that end of every text, or an empty string."""
    for step in _steps(definition["post_processor"], "processors"):
        match step:
            case {"type": "TemplateProcessing", "single": [_, *_] as parts} if "SpecialToken" in parts[end]:
                return parts[end]["SpecialToken"]["id"]
    return ""


def _chat_templates(folder: Path, options: JsonConfig) -> dict[str, Any]:
    path = folder / "chat_template.jinja"
    templates = read_text(path) if path.exists() else options.values.get("chat_template") or []
    if not isinstance(templates, list):
        templates = [{"name": "default", "template": templates}]
    named = {}
    for entry in templates:
        match entry:
            case {"name": str(name), "template": str(template)}:
                named[re.sub(r"\W", "_", name, flags=re.ASCII)] = template.encode(errors="replace").decode()
            case _:
                raise options.fault("chat_template should be a string, or a list of names and templates")
    keys: dict[str, Any] = {"tokenizer.chat_template": named.pop("default")} if "default" in named else {}
    if named:
        keys["tokenizer.chat_templates"] = list(named)
    return keys | {f"tokenizer.chat_template.{name}": template for name, template in named.items()}
