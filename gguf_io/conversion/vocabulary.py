"""Translates `tokenizer.json` and the files beside it into the `tokenizer.*` keys of a GGUF file.

GGUF has four kinds of vocabulary: byte-level BPE ("gpt2"), SentencePiece ("llama"), Gemma 4's BPE, and WordPiece
("bert"). Below, `definition` is the content of tokenizer.json, and `tokens` and `types` are indexed by token id. The
helpers return keys without the prefix `tokenizer.ggml.`.
"""

import re
from pathlib import Path
from typing import Any

import numpy as np

from gguf_io.conversion.json_config import JsonConfig, valid_unicode
from gguf_io.conversion.special_tokens import chat_template_metadata, special_token_keys
from gguf_io.conversion.tokenizer_json import Json, load_tokenizer_json, pipeline_steps
from gguf_io.errors import FileError
from gguf_io.header import MAX_COUNT
from gguf_io.layout import TokenType
from gguf_io.pretokenizers import EACH_DIGIT, GPT2_WORDS, PRE_TOKENIZERS

_OTHER_TOKENIZER_FILES = ("tokenizer.model", "vocab.json", "tokenizer_config.json")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
# llama.cpp takes these for control tokens even when the checkpoint does not say so.
_LOOKS_LIKE_CONTROL = re.compile(r"<\|.*\|>|<｜.*｜>|<unused.*>|<pad>|<mask>|<2mass>|\[@BOS@\]")
# Gemma 4 frames reasoning and tool calls with these, so generated text has to show them.
_GEMMA4_SHOWN_TOKENS = frozenset(
    ("<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>", '<|"|>')
)


def vocabulary_metadata(folder: Path, config: JsonConfig, n_vocab: int) -> dict[str, Any]:
    """Return all `tokenizer.*` keys. `config` is the model's config.json, and `n_vocab` counts its embeddings."""
    path = folder / "tokenizer.json"
    if not path.exists():
        if any((folder / name).exists() for name in _OTHER_TOKENIZER_FILES):
            raise FileError(f"{path}: no such file; `transformers` writes it when it saves this model's tokenizer")
        return {"tokenizer.ggml.model": "none"}
    if n_vocab > MAX_COUNT:
        raise config.error(f"vocab_size is {n_vocab}, and at most {MAX_COUNT} tokens are supported")

    definition = load_tokenizer_json(path)
    tokenizer_config = JsonConfig.load(folder / "tokenizer_config.json", optional=True)
    tokens, types = _tokens_and_types(path, definition, tokenizer_config, n_vocab)
    special = special_token_keys(folder, config, tokenizer_config, definition, tokens)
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
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return metadata | chat_template_metadata(folder, tokenizer_config)


def _tokens_and_types(
    path: Path, definition: Json, tokenizer_config: JsonConfig, n_vocab: int
) -> tuple[list[str], list[TokenType]]:
    """Return the text and the type of every token id. An id that the tokenizer does not use gets a placeholder."""
    by_id = {token_id: (text, TokenType.NORMAL) for text, token_id in definition["model"]["vocab"].items()}
    for token_id, text, is_special in _added_tokens(definition, tokenizer_config):
        # Gemma 3's text-only models keep the image token in their tokenizer, and have no embedding for it.
        if token_id >= n_vocab and is_special:
            continue
        is_control = is_special or _LOOKS_LIKE_CONTROL.fullmatch(text)
        by_id[token_id] = (text, TokenType.CONTROL if is_control else TokenType.USER_DEFINED)
    if max(by_id, default=0) >= n_vocab:
        raise FileError(f"{path}: it has a token with id {max(by_id)}, and the model has only {n_vocab} embeddings")
    entries = [by_id.get(token_id) or (f"[PAD{token_id}]", TokenType.UNUSED) for token_id in range(n_vocab)]
    return [text for text, _ in entries], [token_type for _, token_type in entries]


def _added_tokens(definition: Json, tokenizer_config: JsonConfig) -> list[tuple[int, str, bool]]:
    """Return the id and the text of each added token, and whether it is special."""
    added = [(token["id"], token["content"], token["special"]) for token in definition["added_tokens"]]
    known = definition["model"]["vocab"] | {text: token_id for token_id, text, _ in added}
    known_ids = set(known.values())
    # `transformers` also adds the tokens that only tokenizer_config.json lists.
    for key, token in tokenizer_config.get("added_tokens_decoder", dict, {}).items():
        match token:
            case {"content": str(text)} if re.fullmatch(r"[0-9]{1,9}", key):
                if text not in known and int(key) not in known_ids:
                    added.append((int(key), valid_unicode(text), token.get("special") is True))
            case _:
                raise tokenizer_config.error("added_tokens_decoder should map ids to tokens")
    return added


def _byte_level_keys(path: Path, definition: Json) -> dict[str, Any]:
    """GGUF stores only a name for the pre-tokenizer, so find the name whose patterns are the checkpoint's."""
    model = definition["model"]
    normalizers = {step["type"] for step in pipeline_steps(definition["normalizer"], "normalizers")}
    patterns = _split_patterns(definition)
    name = next((name for name, pre in PRE_TOKENIZERS.items() if pre.patterns == patterns), None)
    # gpt-oss sets ignore_merges and others with its pattern do not; GGUF has one name for both.
    if name and name != "gpt-4o" and PRE_TOKENIZERS[name].ignore_merges != model["ignore_merges"]:
        name = None
    if name is None or normalizers - {"NFC"}:
        raise FileError(f"{path}: the pre-tokenizer is not one of those that convert: {', '.join(PRE_TOKENIZERS)}")
    merges = [" ".join(pair) for pair in model["merges"]]
    return {"model": "gpt2", "pre": name, "merges": merges, "normalizer.nfc": "NFC" in normalizers}


def _split_patterns(definition: Json) -> tuple[str, ...] | None:
    """Return the regular expressions that a byte-level pre-tokenizer applies, or None if it does anything else."""
    patterns = []
    for step in pipeline_steps(definition["pre_tokenizer"], "pretokenizers"):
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


def _sentencepiece_keys(path: Path, definition: Json, tokens: list[str], types: list[TokenType]) -> dict[str, Any]:
    """Return the keys of a SentencePiece vocabulary, and correct `tokens` and `types` in place."""
    model = definition["model"]
    for index, text in enumerate(tokens):
        if _BYTE_TOKEN.fullmatch(text):
            types[index] = TokenType.BYTE
        elif text == model["unk_token"]:
            types[index] = TokenType.UNKNOWN
        elif types[index] == TokenType.USER_DEFINED:
            # These tokens are matched before spaces become "▁". Gemma's runs of spaces are among them.
            tokens[index] = text.replace("▁", " ")
    # SentencePiece merges the pair whose result scores highest, so an earlier merge becomes a higher score.
    ranks: dict[str, int] = {}
    for left, right in model["merges"]:
        ranks.setdefault(left + right, len(ranks))
    scores = np.array([-ranks.get(text, len(ranks)) for text in tokens], np.float32)
    return {"model": "llama", "pre": "default", "scores": scores, "add_space_prefix": _adds_space(path, definition)}


def _gemma4_keys(path: Path, definition: Json, tokens: list[str], types: list[TokenType]) -> dict[str, Any]:
    """Return the keys of a Gemma 4 vocabulary, and correct `types` in place."""
    if _adds_space(path, definition):
        raise FileError(f"{path}: the tokenizer puts a space before the text, which a Gemma 4 vocabulary cannot")
    for index, text in enumerate(tokens):
        if _BYTE_TOKEN.fullmatch(text):
            types[index] = TokenType.BYTE
        elif text in _GEMMA4_SHOWN_TOKENS:
            types[index] = TokenType.USER_DEFINED
    merges = [" ".join(pair) for pair in definition["model"]["merges"]]
    return {"model": "gemma4", "merges": merges, "add_space_prefix": False}


def _wordpiece_keys(path: Path, definition: Json, tokens: list[str], types: list[TokenType]) -> dict[str, Any]:
    """Return the keys of a WordPiece vocabulary, and respell `tokens` in place."""
    ids = {text: token_id for token_id, text in enumerate(tokens)}
    model = definition["model"]
    # GGUF's key is misspelled "seperator".
    special_tokens = {"bos": "[CLS]", "eos": "[SEP]", "seperator": "[SEP]", "unknown": model["unk_token"]}
    normalizer = definition["normalizer"] or {}
    pre_tokenizer = definition["pre_tokenizer"] or {}
    is_bert = (
        normalizer.get("type") == "BertNormalizer"
        and normalizer["handle_chinese_chars"]
        and pre_tokenizer.get("type") == "BertPreTokenizer"
        and model["continuing_subword_prefix"] == "##"
        and all(text in ids for text in special_tokens.values())
    )
    if not is_bert:
        raise FileError(f"{path}: this WordPiece tokenizer is not BERT's, which is the one that converts")

    # WordPiece marks the continuation of a word with "##", whereas GGUF marks the start of a word with "▁".
    for index, text in enumerate(tokens):
        if types[index] == TokenType.NORMAL:
            tokens[index] = text.removeprefix("##") if text.startswith("##") else f"▁{text}"
    strip_accents = normalizer["strip_accents"]
    if strip_accents is None:
        strip_accents = normalizer["lowercase"]
    keys = {"normalizer.lowercase": normalizer["lowercase"], "normalizer.strip_accents": strip_accents}
    keys |= {f"{role}_token_id": ids[text] for role, text in special_tokens.items()}
    return keys | {"model": "bert", "pre": "default", "add_bos_token": True}


def _adds_space(path: Path, definition: Json) -> bool:
    """Return whether a SentencePiece tokenizer puts a space before the text.

    Apart from that, it may only replace spaces with "▁". GGUF can describe no other step, so any other is an error.
    """
    steps = pipeline_steps(definition["normalizer"], "normalizers") + pipeline_steps(
        definition["pre_tokenizer"], "pretokenizers"
    )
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
