"""`syclama chat` holds a conversation on the terminal, or answers messages from standard input."""

import argparse
import signal
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path

import host_os
from sycl_backend import Error
from syclama.chat import Message, Part
from syclama.cli import flags, loading
from syclama.cli.chat_commands import SavedFiles, parse_command, print_help
from syclama.cli.console import interruptible, say, write
from syclama.cli.paths import comma_separated, typed_paths
from syclama.cli.repeated import Once
from syclama.cli.summary import speeds, sum_up
from syclama.files import read_text
from syclama.generation import Prompt, Sequence
from syclama.llm.cache_file import CacheFile
from syclama.llm.conversation import Conversation, Show, user_message
from syclama.llm.engine import Engine
from syclama.llm.image_files import read_image_file
from syclama.llm.input_processor import InputProcessor
from syclama.llm.request import ChatRequest
from syclama.runtime.kv_cache import MIN_CACHED_PREFIX
from syclama.runtime.prompt import common_prefix_length

HELP = "talk to a model, with its own chat template"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_model_arguments(parser, n_ctx=flags.CONVERSATION_N_CTX_HELP)
    group = parser.add_argument_group("conversation")
    add_system = partial(group.add_mutually_exclusive_group().add_argument, action=Once)
    add_system("-sys", "--system-prompt", metavar="TEXT", help="the system message")
    add_system("-sysf", "--system-prompt-file", type=Path, metavar="FILE", help="a UTF-8 file that holds it")
    add_first = partial(group.add_mutually_exclusive_group().add_argument, action=Once)
    add_first("-p", "--prompt", metavar="TEXT", help="the first message")
    add_first("-f", "--file", type=Path, help="a UTF-8 file that holds it")
    about = "an image for the first message; repeat the flag, or put commas between several"
    group.add_argument("--image", type=comma_separated, action="extend", default=[], metavar="FILE", help=about)
    group.add_argument("-st", "--single-turn", action="store_true", help="answer once; piped text comes before -p")
    about = "print speeds after each answer (default: yes)"
    group.add_argument("--show-timings", action=argparse.BooleanOptionalAction, default=True, help=about)
    flags.add_generating_arguments(parser, chats=True)


def run(arguments: argparse.Namespace) -> int:
    system = loading.read_given(arguments, arguments.system_prompt, arguments.system_prompt_file)
    question = loading.read_given(arguments, arguments.prompt, arguments.file)
    document = loading.read_piped() if arguments.single_turn else None
    first = _joined(document, question)  # In this order, a prompt cache serves other questions about the document.
    if arguments.single_turn and not first and not sys.stdin.isatty():
        raise Error("there is no message: give one with -p or -f, or on standard input")
    images = [read_image_file(name) for name in arguments.image]
    model = loading.read_model(arguments)

    def check_model(input_processor: InputProcessor) -> None:
        """Refuse a bad chat template or a bad image before any weight is read."""
        input_processor.template  # noqa: B018 - This compiles it.
        for name, image in zip(arguments.image, images, strict=True):
            _check_image(input_processor, name, image)

    with interruptible():
        engine = loading.start_engine(arguments, model, check_model, n_ctx=flags.CONVERSATION_N_CTX, n_parallel=1)
    with engine:
        summary = _Summary(engine.cache_file, arguments.show_timings)
        if arguments.single_turn and (_joined(document) or images) and _joined(question):
            with interruptible():
                summary.sequences += _save_document(engine, system, images, first, _joined(document))
        attachments = _Attachments(engine.input_processor, images)
        status = _converse(Conversation(engine, system, say), first, attachments, summary, arguments.single_turn)
        sum_up(engine, arguments.explain)
    return status


def _joined(*texts: str | None) -> str:
    """Join the texts that are not blank into one message, with an empty line between them."""
    return "\n\n".join(text.removesuffix("\n") for text in texts if text and text.strip())


def _check_image(input_processor: InputProcessor, name: str, image: bytes) -> None:
    try:
        input_processor.check_image(image)
    except Error as error:
        raise Error(f"{name}: {error}") from None


def _save_document(
    engine: Engine, system: str | None, images: list[bytes], message: str, document: str
) -> list[Sequence]:
    """Save the prompt up to the end of the images and the document in --prompt-cache. Return the sequences that ran.

    A recurrent or windowed model cannot cut a saved sequence short. So it can reuse the document for another question
    only if it was saved without this one. Other models need no such step.
    """
    if not engine.cache_file or engine.cache_file.read_only or engine.memory_plan.can_rewind:
        return []
    system_messages = [{"role": "system", "content": system}] if system else []

    def prompt_for(text: str) -> Prompt:
        engine.input_processor.refuse_if_huge(text)
        messages = [*system_messages, user_message(text, images)]
        return engine.input_processor.chat_prompt(ChatRequest(messages=messages))

    prompt = prompt_for(message)
    engine.input_processor.check(len(prompt), needs_room=False)
    n_shared = common_prefix_length(prompt.keys, prompt_for(document).keys)
    return [engine.save_prefix(prompt.prefix(n_shared))] if n_shared > MIN_CACHED_PREFIX else []


class _Attachments:
    """The texts of /read and the images of /image, which go with the next message."""

    def __init__(self, input_processor: InputProcessor, images: list[bytes]) -> None:
        self._input_processor = input_processor
        self._texts: list[str] = []
        self._images = list(images)

    def add_text(self, name: str) -> None:
        self._texts.append(read_text(Path(name)))

    def add_image(self, name: str) -> None:
        image = read_image_file(name)
        _check_image(self._input_processor, name, image)
        self._images.append(image)

    def clear(self) -> None:
        self._texts = []
        self._images = []

    def take_with(self, text: str) -> Message:
        message = user_message(_joined(*self._texts, text), self._images)
        self.clear()
        return message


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


def _converse(
    conversation: Conversation, first: str, attachments: _Attachments, summary: _Summary, is_single_turn: bool
) -> int:
    """Answer `first` and then each message of standard input. Return the command's exit status."""
    status = 0
    files = SavedFiles(conversation)
    for number, line in enumerate(chain([first] if first else [], _messages())):
        files.next_line()
        try:
            # A first message from a flag or a pipe is text, even if it looks like a command.
            words = [] if first and number == 0 else parse_command(line)
            match words:
                case ["/exit"]:
                    break
                case ["/clear"]:
                    conversation.clear()
                    files.start_anew()
                    attachments.clear()
                    say("[the conversation is forgotten]")
                case ["/help"]:
                    print_help()
                case ["/save", name]:
                    files.save(name)
                case ["/load", name]:
                    files.load(name)
                case ["/read" | "/image" as command, names]:
                    add = attachments.add_text if command == "/read" else attachments.add_image
                    for name in typed_paths(names):
                        add(name)
                        say(f"[{name} goes with your next message]")
                case ["/regen"]:
                    _answer(conversation, conversation.answer_again, summary)
                case _:
                    message = attachments.take_with(line)
                    _answer(conversation, partial(conversation.answer, message), summary)
                    if is_single_turn:
                        break
        except Error as error:
            if is_single_turn:
                raise
            say(f"error: {' '.join(str(error).splitlines())}")
            # A person has seen the error and gone on, but a script needs the status.
            status = 0 if sys.stdin.isatty() else 1
    return status


def _messages() -> Iterator[str]:
    """Yield the messages of standard input, one a line. A line that ends in a backslash goes on in the next."""
    is_terminal = sys.stdin.isatty()
    if is_terminal:
        host_os.let_lines_be_edited()
        say(f"/help lists the commands, and /exit or {host_os.END_OF_INPUT} ends the chat. Ctrl-C stops an answer.")
    lines: list[str] = []
    while True:
        marker = "  " if lines else "> "
        try:
            line = input(marker if is_terminal else "").removesuffix("\r").removeprefix("\ufeff")
        except EOFError:
            break
        except UnicodeDecodeError:
            raise Error("standard input is not UTF-8 text") from None
        except KeyboardInterrupt:
            if not is_terminal:
                raise
            say("")
            lines = []
            continue
        lines.append(line.removesuffix("\\"))
        if line.endswith("\\"):
            continue
        message = "\n".join(lines)
        lines = []
        if message.strip():
            yield message
    if "".join(lines).strip():
        yield "\n".join(lines)


@contextmanager
def _stopping(conversation: Conversation) -> Iterator[None]:
    """Let Ctrl-C end the answer, and not the command."""
    previous = signal.signal(signal.SIGINT, lambda *_: conversation.stop())
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous)


def _answer(conversation: Conversation, ask: Callable[[Show], list[Sequence]], summary: _Summary) -> None:
    """Print an answer on standard output, and the reasoning before it, dimmed, on standard error."""
    was_reasoning = False

    def show(parts: Iterable[Part]) -> None:
        nonlocal was_reasoning
        for part in parts:
            if part.kind == "reasoning":
                text = f"\x1b[2m{part.text}\x1b[0m" if sys.stderr.isatty() else part.text
                print(text, end="", file=sys.stderr, flush=True)
            else:
                if was_reasoning:
                    say("\n")
                write(part.text)
            was_reasoning = part.kind == "reasoning"

    with _stopping(conversation):
        summary.sequences += ask(show)
    write("\n")
    summary.tell()
