"""The fill-in-the-middle (FIM) prompt, which asks a code model for the text between a prefix and a suffix."""

from syclama.llm.request import BadRequest, InfillRequest
from syclama.tokenizer import Tokenizer


def infill_tokens(tokenizer: Tokenizer, request: InfillRequest, n_ctx: int) -> list[int]:
    """Return the prompt. Texts are tokenized only as far as is needed to see that it exceeds `n_ctx`."""
    prefix_mark = tokenizer.fim_id("pre")
    suffix_mark = tokenizer.fim_id("suf")
    middle_mark = tokenizer.fim_id("mid")
    repository_mark = tokenizer.fim_id("rep")
    file_mark = tokenizer.fim_id("sep")
    if prefix_mark is None or suffix_mark is None or middle_mark is None:
        raise BadRequest("this model has no tokens for filling in the middle of a text", code="not_supported")

    def encode(text: str) -> list[int]:
        return tokenizer.encode_prefix(text, n_ctx + 1)

    tokens = list(tokenizer.bos_and_eos[0])
    # A request names neither its repository nor its own file, so "project" and "file" stand in for those names.
    if repository_mark is not None and file_mark is not None:
        tokens += [repository_mark, *encode("project\n")]
    for name, text in request.other_files:
        if file_mark is None:
            tokens += encode(f"{text}\n\n")
        else:
            tokens += [file_mark, *encode(f"{name}\n{text}")]
        if len(tokens) > n_ctx:
            break
    if file_mark is not None:
        tokens += [file_mark, *encode("file\n")]
    tokens += [prefix_mark, *encode(request.prefix + request.begun)]
    tokens += [suffix_mark, *encode(request.suffix)]
    return [*tokens, middle_mark]
