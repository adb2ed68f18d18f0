"""The prompt that asks a code model for the middle of a file."""

from syclama.llm.request import BadRequest, InfillRequest
from syclama.tokenizer import Tokenizer


def infill_tokens(tokenizer: Tokenizer, request: InfillRequest, n_ctx: int) -> list[int]:
    before, after, middle, repository, file = (tokenizer.fim_id(role) for role in ("pre", "suf", "mid", "rep", "sep"))
    if before is None or after is None or middle is None:
        raise BadRequest("this model has no tokens for filling in the middle of a text", code="not_supported")

    def plain(text: str) -> list[int]:
        return tokenizer.encode_prefix(text, n_ctx + 1)

    tokens = tokenizer.bos_and_eos[0]
    if repository is not None and file is not None:
        tokens += [repository, *plain("project\n")]
    for name, text in request.other_files:
        tokens += plain(f"{text}\n\n") if file is None else [file, *plain(f"{name}\n{text}")]
        if len(tokens) > n_ctx:
            break
    tokens += [] if file is None else [file, *plain("file\n")]
    return [*tokens, before, *plain(request.prefix + request.begun), after, *plain(request.suffix), middle]
