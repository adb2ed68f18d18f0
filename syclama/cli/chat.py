"""syclama chat"""

import argparse
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np

import host_os
from sycl_backend import Error
from syclama.chat import Part
from syclama.cli import options
from syclama.cli.console import interruptible, progress, say, speeds, sum_up, write
from syclama.cli.repeated import Once
from syclama.files import read_text
from syclama.generation import Sequence
from syclama.generation.prefixes import MIN_CACHED_PREFIX, common_prefix_length
from syclama.llm.cache_file import CacheFile
from syclama.llm.conversation import Conversation
from syclama.llm.engine import Command, Engine
from syclama.llm.request import ChatRequest

HELP = "talk to a model, with its own chat template"
_COMMANDS = "/clear forgets the conversation, /regen answers again, /read FILE adds a file to your next message"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser, n_ctx=options.FITTING)
    group = parser.add_argument_group("conversation")
    system = partial(group.add_mutually_exclusive_group().add_argument, action=Once)
    first = partial(group.add_mutually_exclusive_group().add_argument, action=Once)
    system("-sys", "--system-prompt", metavar="TEXT", help="the system message")
    system("-sysf", "--system-prompt-file", type=Path, metavar="FILE", help="a UTF-8 file that holds it")
    first("-p", "--prompt", metavar="TEXT", help="the first message")
    first("-f", "--file", type=Path, help="a UTF-8 file that holds it")
    group.add_argument("-st", "--single-turn", action="store_true", help="answer once; piped text comes before -p")
    about = "print speeds after each answer (default: yes)"
    group.add_argument("--show-timings", action=argparse.BooleanOptionalAction, default=True, help=about)
    options.add_generating_arguments(parser, chats=True)


def _joined(*texts: str | None) -> str:
    return "\n\n".join(text.removesuffix("\n") for text in texts if text and text.strip())


def run(arguments: argparse.Namespace) -> int:
    system = options.read_given(arguments, arguments.system_prompt, arguments.system_prompt_file)
    question = options.read_given(arguments, arguments.prompt, arguments.file)
    document = options.read_piped() if arguments.single_turn else None
    first = _joined(document, question)  # In this order, a prompt cache serves other questions about the document.
    if arguments.single_turn and not first and not sys.stdin.isatty():
        raise Error("there is no message: give one with -p or -f, or on standard input")
    model, command = options.read_model(arguments), Command(vet=lambda input_processor: input_processor.template)
    with interruptible():
        llm = options.read_llm(arguments, model, command, n_ctx=options.LONGEST_UNASKED, n_parallel=1)
    with llm:
        summary = _Summary(llm._engine.cache_file, arguments.show_timings)
        if _joined(document) and _joined(question):
            with interruptible():
                summary.sequences += _save_document(llm._engine, system, first, _joined(document))
        status = _converse(arguments, Conversation(llm, system), first, summary)
        sum_up(llm, arguments.explain)
    return status


def _save_document(host: Engine, system: str | None, message: str, document: str) -> list[Sequence]:
    """Save the prompt up to the document's end, if the model could not go back there later. Return the jobs."""
    if not host.cache_file or host.cache_file.read_only or host.executor.can_rewind:
        return []
    opening = [{"role": "system", "content": system}] if system else []

    def tokens_for(text: str) -> list[int]:
        host.input_processor.refuse_if_huge(text)
        template, prompt, _ = host.input_processor.rendered(
            ChatRequest(messages=[*opening, {"role": "user", "content": text}])
        )
        return template.tokenize(prompt)

    tokens = tokens_for(message)
    host.input_processor.check(len(tokens), needs_room=False)
    n_shared = common_prefix_length(np.array(tokens), np.array(tokens_for(document)))
    return [host.save_prefix(tokens[:n_shared])] if n_shared > MIN_CACHED_PREFIX else []


class _Summary:
    """Says after each answer how fast it was, and after the first how much of the prompt cache it reused."""

    def __init__(self, cache_file: CacheFile | None, shows_speeds: bool) -> None:
        self.sequences: list[Sequence] = []  # These have run since the last summary.
        self._untold_cache_file = cache_file
        self._shows_speeds = shows_speeds

    def tell(self) -> None:
        if self._untold_cache_file and self.sequences:
            self._untold_cache_file.tell_reuse(self.sequences[0].n_cached or 0)
            self._untold_cache_file = None
        if self._shows_speeds:
            say(f"[{'; '.join(speeds(self.sequences))}]")
        self.sequences = []


def _converse(arguments: argparse.Namespace, conversation: Conversation, first: str, summary: _Summary) -> int:
    status, files = 0, list[str]()
    for number, line in enumerate(chain([first] if first else [], _messages())):
        # A first message from a flag or a pipe is text, whatever it says.
        words = [] if first and not number else line.strip().split(maxsplit=1)
        try:
            match words:
                case ["/exit"]:
                    break
                case ["/clear"]:
                    conversation.turns, files = [], []
                    say("[the conversation is forgotten]")
                case ["/read"]:
                    raise Error("/read needs the name of a file")
                case ["/read", name]:
                    files.append(read_text(Path(os.path.expanduser(name.strip("\"'")))))
                    say(f"[{name} goes with your next message]")
                case ["/regen"]:
                    _answer(conversation, conversation.answer_again, summary)
                case _:
                    message, files = _joined(*files, line), []
                    _answer(conversation, partial(conversation.answer, message), summary)
                    if arguments.single_turn:
                        break
        except Error as error:
            if arguments.single_turn:
                raise
            say(f"error: {error}")
            status = int(not sys.stdin.isatty())
    return status


def _messages() -> Iterator[str]:
    """One a line. A line that ends in a backslash goes on in the next."""
    if typed := sys.stdin.isatty():
        host_os.let_lines_be_edited()
        say(f"{_COMMANDS},\nand /exit or {host_os.END_OF_INPUT} ends the chat. Ctrl-C stops an answer.")
        say("End a line with \\ to go on in the next.")
    lines: list[str] = []
    while True:
        try:
            line = input(("  " if lines else "> ") if typed else "").removesuffix("\r").removeprefix("\ufeff")
        except EOFError:
            break
        except UnicodeDecodeError:
            raise Error("standard input is not UTF-8 text") from None
        except KeyboardInterrupt:
            if not typed:
                raise
            say("")
            lines = []
            continue
        lines.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            message, lines = "\n".join(lines), []
            yield from [message] if message.strip() else []
    yield from ["\n".join(lines)] if "".join(lines).strip() else []


@contextmanager
def _stopping(conversation: Conversation) -> Iterator[None]:
    previous = signal.signal(signal.SIGINT, lambda *_: conversation.stop())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _answer(conversation: Conversation, ask: Callable[..., list[Sequence]], summary: _Summary) -> None:
    """The answer goes to standard output, and the reasoning before it to standard error."""
    thinking = False

    def show(parts: Iterable[Part]) -> None:
        nonlocal thinking
        for kind, text, _ in parts:
            showing.close()
            if thinking and kind != "reasoning":
                say("\n")
            if thinking := kind == "reasoning":
                print(f"\x1b[2m{text}\x1b[0m" if sys.stderr.isatty() else text, end="", file=sys.stderr, flush=True)
            else:
                write(text)

    with _stopping(conversation), ExitStack() as showing:
        summary.sequences += ask(show, showing.enter_context(progress()))
    write("\n")
    summary.tell()
