"""Recognizes special tokens by their text, as llama.cpp does, because GGUF files do not record every token's role.

Each function takes `ids`, the vocabulary's map from a token's text to its id.
"""

from collections.abc import Callable, Iterable, Mapping

from gguf_io.layout import TokenType

# A token with one of these texts ends generation. llama.cpp calls them EOG tokens.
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
# The tokens with these roles end generation too. Each role has the texts to try if the file names no token for it.
# Code models stop where padding, another repository or another file would begin.
_END_ROLES = {
    "eot": (),
    "eom": (),
    "fim_pad": ("<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"),
    "fim_rep": ("<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"),
    "fim_sep": ("<|file_sep|>",),
}
# These are the usual texts of the fill-in-the-middle (FIM) tokens, by role.
_FIM_TEXTS = {
    "pre": ("<|fim_prefix|>", "<fim-prefix>", "<fim_prefix>", "<｜fim▁begin｜>", "<PRE>", "▁<PRE>", "<|code_prefix|>"),
    "suf": ("<|fim_suffix|>", "<fim-suffix>", "<fim_suffix>", "<｜fim▁hole｜>", "<SUF>", "▁<SUF>", "<|code_suffix|>"),
    "mid": ("<|fim_middle|>", "<fim-middle>", "<fim_middle>", "<｜fim▁end｜>", "<MID>", "▁<MID>", "<|code_middle|>"),
    "rep": _END_ROLES["fim_rep"],
    "sep": _END_ROLES["fim_sep"],
}
# gpt-oss frames its reasoning and its answer with these, which would run together if they were hidden.
_VISIBLE_TEXTS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>")


def find_end_ids(
    ids: Mapping[str, int], special_id: Callable[[str, int | None], int | None], eos_id: int | None
) -> frozenset[int]:
    """Return the tokens that end generation. `special_id(role, default)` gives the file's token for a role."""
    candidates = {eos_id, *map(ids.get, _END_TEXTS)}
    for role, texts in _END_ROLES.items():
        candidates.add(special_id(role, _first_present(ids, texts)))
    exceptions = _non_ending_tokens(ids)
    return frozenset(token for token in candidates if token is not None and token not in exceptions)


def find_fim_id(ids: Mapping[str, int], role: str) -> int | None:
    """Return the FIM token for a role, such as "pre", for a file that does not name it."""
    return _first_present(ids, _FIM_TEXTS[role])


def correct_types(ids: Mapping[str, int], types: list[int], end_ids: frozenset[int]) -> None:
    """Fix `types` in place. Control tokens are hidden from generated text, and user-defined ones are shown."""
    known_end_ids = {ids[text] for text in _END_TEXTS if text in ids}
    for token in end_ids:
        if token in known_end_ids or types[token] == TokenType.USER_DEFINED:
            types[token] = TokenType.CONTROL
    for text in _VISIBLE_TEXTS:
        if text in ids:
            types[ids[text]] = TokenType.USER_DEFINED
    for token, token_type in _non_ending_tokens(ids).items():
        types[token] = token_type


def _first_present(ids: Mapping[str, int], texts: Iterable[str]) -> int | None:
    return next((ids[text] for text in texts if text in ids), None)


def _non_ending_tokens(ids: Mapping[str, int]) -> dict[int, TokenType]:
    """Return the tokens that end generation in other vocabularies but not in this one, each with its true type."""
    found = {}
    # In gpt-oss, <|end|> closes one message of a reply, such as the reasoning.
    is_gpt_oss = ids.keys() & {"<|call|>", "<|calls|>"} and ids.keys() & {"<|return|>", "<|flush|>"}
    if is_gpt_oss and "<|end|>" in ids:
        found[ids["<|end|>"]] = TokenType.USER_DEFINED
    # In Gemma 4, </s> is the HTML tag.
    is_gemma4 = "<|tool_response>" in ids
    if is_gemma4 and "</s>" in ids:
        found[ids["</s>"]] = TokenType.NORMAL
    return found
