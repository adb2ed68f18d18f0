"""The commands that can be typed in `syclama chat`: telling them from messages, and saving and loading."""

import difflib
import os
import re
from pathlib import Path

from sycl_backend import Error
from syclama.chat import Message
from syclama.cli.console import say
from syclama.cli.paths import typed_paths
from syclama.llm.conversation import Conversation
from syclama.llm.conversation_file import as_json, read_conversation, write_conversation

_COMMANDS = {
    "/read FILE": "add a text file to your next message",
    "/image FILE": "add an image to your next message",
    "/regen": "answer the last message again",
    "/clear": "forget everything but the system message",
    "/save FILE": "write the conversation to a JSON file",
    "/load FILE": "go on with a saved conversation",
    "/help": "list these commands",
    "/exit": "end the chat",
}
_TAKES_FILE = {usage.split()[0]: usage.endswith("FILE") for usage in _COMMANDS}
# Two swapped letters, as in /laod, score 0.8. Folders such as /home and /srv stay below this.
_TYPO_SIMILARITY = 0.75


def print_help() -> None:
    for usage, meaning in _COMMANDS.items():
        say(f"{usage:<13}{meaning}")
    say("Ctrl-C stops an answer. End a line with \\ to go on in the next.")


def parse_command(line: str) -> list[str]:
    """Return a line's command, followed by its file if it takes one. Return nothing if the line is a message."""
    first, *rest = line.strip().split(maxsplit=1)
    name = first.lower()
    if name in _TAKES_FILE:
        if _TAKES_FILE[name] and not rest:
            raise Error(f"{name} needs the name of a file")
        if rest and not _TAKES_FILE[name]:
            raise Error(f"{name} takes nothing after it")
        if "\0" in line:
            raise Error("the name of a file cannot hold a NUL character")
        return [name, *rest]
    if not re.fullmatch(r"/[a-z?]*", name) or (first != "/" and os.path.exists(first)):
        return []
    if similar := difflib.get_close_matches(name, _TAKES_FILE, n=1, cutoff=_TYPO_SIMILARITY):
        raise Error(f"there is no command {first}; did you mean {similar[0]}?")
    if not rest:
        raise Error(f"there is no command {first}; /help lists them")
    return []


class SavedFiles:
    """Runs /save and /load. One that would lose a conversation is refused, and runs if it is repeated at once."""

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._on_disk: list[Message] = []  # These were last saved or loaded.
        self._refused: tuple[str, Path] | None = None
        self._repeatable: tuple[str, Path] | None = None

    def next_line(self) -> None:
        """Call this before each line, since a refusal can be overruled only by the line after it."""
        self._repeatable = self._refused
        self._refused = None

    def start_anew(self) -> None:
        """Call this when the conversation is cleared. What follows does not continue the last file."""
        self._on_disk = []

    def save(self, typed_name: str) -> None:
        path = _one_path(typed_name)
        if not self._conversation.turns:
            raise Error("there is nothing to save yet")
        messages = as_json(self._conversation.messages)
        replaced = _messages_to_replace(path)
        if replaced not in (self._on_disk, messages[: len(replaced)]):
            self._refuse_once("/save", path, f"{path} holds another conversation; repeat the command to replace it")
        write_conversation(path, messages, self._conversation.n_forgotten)
        self._on_disk = messages
        say(f"[saved {_count(messages)} in {path}]")

    def load(self, typed_name: str) -> None:
        path = _one_path(typed_name)
        saved = read_conversation(path)
        try:
            self._conversation.check(saved.messages)
        except Error as error:
            raise Error(f"{path}: {error}") from None
        if self._conversation.turns and as_json(self._conversation.messages) != self._on_disk:
            self._refuse_once(
                "/load", path, "this conversation is not saved; /save it, or repeat the command to drop it"
            )
        self._conversation.restore(saved.messages, saved.n_forgotten)
        self._on_disk = saved.messages
        say(f"[loaded {_count(saved.messages)} from {path}]")
        if saved.messages[-1]["role"] == "user":
            say("[the last message has no answer; /regen gives one]")

    def _refuse_once(self, command: str, path: Path, reason: str) -> None:
        if self._repeatable != (command, path):
            self._refused = (command, path)
            raise Error(reason)


def _one_path(typed_name: str) -> Path:
    name, *others = typed_paths(typed_name)
    if others or not os.path.basename(name):
        raise Error(f"{typed_name} is not the name of one file")
    return Path(name)


def _messages_to_replace(path: Path) -> list[Message]:
    """Return the messages that saving to `path` would overwrite. Refuse a file that holds anything else."""
    if not os.path.exists(path) or (os.path.isfile(path) and not os.path.getsize(path)):
        return []
    try:
        saved = read_conversation(path)
    except Error as error:
        raise Error(f"{error}; it is left as it is, so name another file") from None
    if saved.has_other_keys:
        raise Error(f"{path} holds more than a conversation; it is left as it is, so name another file")
    return saved.messages


def _count(messages: list[Message]) -> str:
    return "1 message" if len(messages) == 1 else f"{len(messages)} messages"
