"""Roles that files do not record, and that llama.cpp therefore knows by a token's text."""

from collections.abc import Callable, Mapping

from gguf_io.layout import TokenType

_END_TEXTS = (
    "</s>",
    "<EOT>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|calls|>",
    "<|call|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|end|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|eot|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<|im_end|>",
    "<|return|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "[EOS]",
    "[EOT]",
    "[e~[",
    "_<EOT>",
)
# Code models also stop where padding, another repository or another file would begin.
_END_KEYS_AND_FALLBACK_TEXTS = {
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
_FIM_TEXTS = {
    "pre": ("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>", "<|code_prefix|>"),
    "suf": ("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>", "<|code_suffix|>"),
    "mid": ("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>", "<|code_middle|>"),
    "rep": _END_KEYS_AND_FALLBACK_TEXTS["fim_rep"],
    "sep": _END_KEYS_AND_FALLBACK_TEXTS["fim_sep"],
}
# gpt-oss frames its reasoning and its answer with these, which would run together if they were hidden.
_SHOWN_TEXTS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")


def end_ids(
    ids: Mapping[str, int], special_id: Callable[[str, int | None], int | None], eos_id: int | None
) -> frozenset[int]:
    """The tokens that end generation. `special_id` gives the file's token for a role, or else its second argument."""
    found = {eos_id, *map(ids.get, _END_TEXTS)}
    for role, texts in _END_KEYS_AND_FALLBACK_TEXTS.items():
        found.add(special_id(role, next((ids[text] for text in texts if text in ids), None)))
    return frozenset(token for token in found - _false_ends(ids).keys() if token is not None)


def fim_default(ids: Mapping[str, int], role: str) -> int | None:
    return next((ids[text] for text in _FIM_TEXTS[role] if text in ids), None)


def correct_types(ids: Mapping[str, int], types: list[int], ends: frozenset[int]) -> None:
    known_ends = {ids[text] for text in _END_TEXTS if text in ids}
    for token in ends:
        if token in known_ends or types[token] == TokenType.USER_DEFINED:
            types[token] = TokenType.CONTROL
    shown = {ids[text]: TokenType.USER_DEFINED for text in _SHOWN_TEXTS if text in ids}
    for token, token_type in (shown | _false_ends(ids)).items():
        types[token] = token_type


def _false_ends(ids: Mapping[str, int]) -> dict[int, TokenType]:
    """Tokens that end generation in other vocabularies and not in this one, with what they are instead."""
    found = {}
    # In gpt-oss, <|end|> closes one message of a reply, such as the reasoning.
    if "<|end|>" in ids and ids.keys() & {"<|call|>", "<|calls|>"} and ids.keys() & {"<|return|>", "<|flush|>"}:
        found[ids["<|end|>"]] = TokenType.USER_DEFINED
    # In Gemma 4, </s> is the HTML tag.
    if "</s>" in ids and "<|tool_response>" in ids:
        found[ids["</s>"]] = TokenType.NORMAL
    return found
