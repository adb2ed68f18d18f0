"""syclama chat"""

import argparse
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import host_os
from sycl_backend import Error
from syclama.chat import Part
from syclama.cli import options
from syclama.cli.console import interruptible, progress, say, sum_up, write
from syclama.llm.conversation import Conversation
from syclama.llm.host import Command

HELP = "talk to a model, with its own chat template"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model_arguments(parser)
    system = parser.add_mutually_exclusive_group().add_argument
    system("-sys", "--system-prompt", metavar="TEXT", help="the system message")
    system("-sysf", "--system-prompt-file", type=Path, metavar="FILE", help="a UTF-8 file that holds it")
    options.add_generating_arguments(parser, chats=True)


def run(arguments: argparse.Namespace) -> int:
    file = arguments.system_prompt_file
    system, model = options.read_text(file) if file else arguments.system_prompt, options.read_model(arguments)
    with interruptible():
        llm = options.read_llm(arguments, model, Command(vet=lambda responder: responder.template), n_parallel=1)
    conversation, status = Conversation(llm, system), 0
    with llm:
        for message in _messages():
            try:
                _answer(conversation, message)
            except Error as error:
                say(f"error: {error}")
                status = int(not sys.stdin.isatty())
        sum_up(llm, arguments.explain)
    return status


def _messages() -> Iterator[str]:
    """One a line. A line that ends in a backslash goes on in the next."""
    if typed := sys.stdin.isatty():
        host_os.let_lines_be_edited()
        say("Ctrl-C stops an answer, and Ctrl-D ends the chat. End a line with \\ to go on in the next.")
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


def _answer(conversation: Conversation, message: str) -> None:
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
        conversation.answer(message, show, showing.enter_context(progress()))
    write("\n")
