"""Making a model write a given reply, and writing tool calls in each syntax.

Only the model's logits are replaced, so sampling and grammars run as usual.
"""

import contextlib
import json
from unittest import mock

import numpy as np

from syclama.generation import Sequence
from syclama.runtime.runner import DeviceRunner
from tests.support.templates import HEADED, TEMPLATES

SOURCES = TEMPLATES | {"headed": HEADED}


@contextlib.contextmanager
def scripted_replies(llm, *replies):
    """Make the model prefer the first of `replies` that still matches what it has written.

    If a grammar forbids that reply, the model falls back on the next. Once none matches, its logits are random.
    """
    tokenizer = llm.model.tokenizer
    pieces = tokenizer.pieces()
    token_by_piece = {piece: token for token, piece in enumerate(pieces) if piece and not tokenizer.is_control(token)}
    choose = Sequence.choose
    noise = np.random.default_rng(0)

    def scripted(sequence, logits, n_ctx):
        written = b"".join(pieces[token] for token in sequence.tokens[sequence.n_prompt :])
        logits = noise.standard_normal(len(logits), np.float32)
        possible = [reply.encode() for reply in replies if reply.encode().startswith(written)]
        for rank, reply in reversed(list(enumerate(possible[:4]))):
            # Favour the tokens that continue the reply, the longest most. At its end, favour the end tokens.
            rest = reply[len(written) :]
            starts = [token_by_piece[rest[:size]] for size in range(24, 0, -1) if rest[:size] in token_by_piece]
            for place, token in enumerate(dict.fromkeys(starts or tokenizer.end_ids)):
                logits[token] = 1000 - 200 * rank - 8 * place
        return choose(sequence, logits, n_ctx)

    # The model's own logits are not needed, and its layers would take most of the time.
    with (
        mock.patch.object(Sequence, "choose", scripted),
        mock.patch.multiple(DeviceRunner, run_layers=_skip, read_results=_skip),
    ):
        yield


def _skip(*arguments):
    pass


def call_in(syntax, name, arguments, dumps=json.dumps, literal=repr):
    """Write a call as a model with that template would. `dumps` writes JSON, and `literal` a Python value."""

    def text_or(write):
        """Return the arguments as text. Strings stay as they are, and `write` formats the other values."""
        return {key: value if isinstance(value, str) else write(value) for key, value in arguments.items()}

    match syntax:
        case "object":
            return f'<tool_call>\n{{"name": "{name}", "arguments": {dumps(arguments)}}}\n</tool_call>'
        case "generic":
            return f'<tool_call>[{{"name": "{name}", "arguments": {dumps(arguments)}}}]</tool_call>'
        case "list":
            return f'[TOOL_CALLS][{{"name": "{name}", "arguments": {dumps(arguments)}, "id": "abcdefghi"}}]'
        case "bare":
            return f'{{"name": "{name}", "parameters": {dumps(arguments)}}}'
        case "named":
            return f"[TOOL_CALLS]{name}[CALL_ID]abcdefghi[ARGS]{dumps(arguments)}"
        case "numbered":
            return f"<|call|>functions.{name}:0<|args|>{dumps(arguments)}<|done|>"
        case "headed":
            return f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>{dumps(arguments)}"
        case "xml":
            body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in text_or(literal).items())
            return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"
        case "pairs":
            body = "".join(f"<key>{key}</key><value>{value}</value>" for key, value in text_or(dumps).items())
            return f"<tool_call>{name}{body}</tool_call>"
        case "typed":
            body = "".join(
                f'<arg name="{key}" string="{json.dumps(isinstance(arguments[key], str))}">{value}</arg>'
                for key, value in text_or(dumps).items()
            )
            return f'<calls><invoke name="{name}">{body}</invoke></calls>'
        case "quoted":
            return f"<|tool_call>call:{name}{_between_marks(arguments)}<tool_call|>"
        case "python":
            body = ", ".join(f"{key}={literal(value)}" for key, value in arguments.items())
            return f"<|calls|>[{name}({body})]<|end|>"
    raise KeyError(syntax)


def _between_marks(value):
    """Write a value as Gemma 4 does, with bare keys and with strings between <|"|> marks."""
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_between_marks(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{','.join(map(_between_marks, value))}]"
    return f'<|"|>{value}<|"|>' if isinstance(value, str) else json.dumps(value)
