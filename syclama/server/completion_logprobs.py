"""Writes the `logprobs` of a choice of /v1/completions: lists of tokens, their scores, and their places in the text."""

from syclama.llm.answer import Answer, Delta
from syclama.sampling import Logprobs
from syclama.server.bodies import Json
from syclama.tokenizer import TextStream, Tokenizer


class CompletionLogprobs:
    """Follows one choice from its start.

    A token's offset counts the characters of the choice's text before it. Tokens that split a character therefore all
    have that character's offset, and each is spelled with escapes for its bytes.
    """

    def __init__(self, tokenizer: Tokenizer, answer: Answer) -> None:
        self._tokenizer = tokenizer
        self._prompt_tokens = answer.sequence.prompt.tokens
        self._echo = answer.output.echo
        self._stream = tokenizer.stream()
        self._offset = len(self._echo)

    def field(self, delta: Delta) -> Json:
        """Return the lists for the choice's next delta."""
        tokens: list[int] = []
        offsets = []
        if delta.prompt_logprobs:
            tokens += self._prompt_tokens
            offsets += self._prompt_offsets()
        for (token, _), *_ in delta.logprobs:
            tokens.append(token)
            offsets.append(self._offset)
            self._offset += len(self._stream.push(token))
        rows = [*delta.prompt_logprobs, *delta.logprobs]
        return {
            "tokens": [self._spelling(token) for token in tokens],
            "token_logprobs": [row[0][1] if row else None for row in rows],
            "top_logprobs": [self._top(row) if row else None for row in rows],
            "text_offset": offsets,
        }

    def _spelling(self, token: int) -> str:
        return self._tokenizer.piece(token).decode(errors="backslashreplace")

    def _top(self, row: Logprobs) -> dict[str, float]:
        """Return the likeliest tokens and the chosen one. Of two that are spelled alike, the likelier stays."""
        chosen, *likeliest = row
        top: dict[str, float] = {}
        for token, value in (*likeliest, chosen):
            top.setdefault(self._spelling(token), value)
        return top

    def _prompt_offsets(self) -> list[int]:
        """Find each token in the echoed text, which lacks any BOS token or leading space that the tokenizer added."""
        stream = TextStream(self._tokenizer.piece)
        offsets = []
        offset = 0
        for token in self._prompt_tokens:
            offsets.append(offset)
            text = stream.push(token)
            if not self._echo.startswith(text, offset):
                text = "" if token == self._tokenizer.bos_id else text.removeprefix(" ")
            offset = min(offset + len(text), len(self._echo))
        return offsets
