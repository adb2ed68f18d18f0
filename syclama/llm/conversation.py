"""The conversation of `syclama chat`, which keeps within its context by forgetting its oldest turns."""

from bisect import bisect_left
from collections import abc
from collections.abc import Callable, Iterable
from contextlib import closing
from itertools import chain

from sycl_backend import Error
from syclama.chat import Message, Part
from syclama.generation import Prompt, Sequence
from syclama.llm.answer import Answer
from syclama.llm.engine import Engine
from syclama.llm.image_parts import image_of, is_image_part
from syclama.llm.request import ChatRequest

Show = Callable[[Iterable[Part]], None]
Turn = list[Message]  # This is a question and its answer. In a loaded file, calls of tools may lie between them.
# This stands for the next question, while a loaded conversation is checked and measured.
_ANY_QUESTION: Message = {"role": "user", "content": "?"}


def user_message(text: str, images: abc.Sequence[bytes] = ()) -> Message:
    """Return a question, after the images that it is about. Each of those is a file's bytes."""
    if not images:
        return {"role": "user", "content": text}
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def _split(messages: list[Message]) -> tuple[list[Message], list[Turn]]:
    """Return the system messages at the start, and the turns after them."""
    system_messages: list[Message] = []
    turns: list[Turn] = []
    for message in messages:
        if not turns and message["role"] in ("system", "developer"):
            system_messages.append(message)
        elif not turns or message["role"] == "user":
            turns.append([message])
        else:
            turns[-1].append(message)
    return system_messages, turns


class Conversation:
    """A history of messages, and the engine that answers them. If the context fills up, an answer still goes on."""

    def __init__(self, engine: Engine, system: str | None, tell: Callable[[str], None]) -> None:
        """`system` is the system message, and `tell` shows the user a notice, such as that turns were forgotten."""
        self._engine = engine
        self._input_processor = engine.input_processor
        self._n_ctx = engine.input_processor.n_ctx
        self._tell = tell
        # All answers share one sampler, so that asking again gives another answer even with a fixed seed.
        self._sampler = engine.input_processor.sampler(engine.input_processor.defaults)
        self._given_system_messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self._system_messages = self._given_system_messages
        self.turns: list[Turn] = []
        self.n_forgotten = 0  # The model no longer sees this many of the oldest turns. They stay, to be saved.
        self._running: Sequence | None = None
        self._is_stopped = False
        self._n_answers = 0

    @property
    def messages(self) -> list[Message]:
        """The whole conversation, with its forgotten turns."""
        return [*self._system_messages, *chain.from_iterable(self.turns)]

    def clear(self) -> None:
        self.turns = []
        self.n_forgotten = 0

    def check(self, messages: list[Message]) -> None:
        """Refuse messages that this model cannot go on from."""
        following = [] if messages[-1]["role"] == "user" else [_ANY_QUESTION]
        self._input_processor.render(ChatRequest(messages=[*messages, *following]))
        for message in messages:
            parts = message["content"] if isinstance(message.get("content"), list) else []
            for part in filter(is_image_part, parts):
                self._input_processor.check_image(image_of(part))

    def restore(self, messages: list[Message], n_forgotten: int) -> None:
        """Go on from messages that passed `check`. If they have a system message, it replaces the given one.

        If they do not all fit, `n_forgotten` turns are forgotten as before, so that a prompt cache has the rest.
        """
        system_messages, self.turns = _split(messages)
        self._system_messages = system_messages or self._given_system_messages
        if self._given_system_messages not in ([], self._system_messages):
            self._tell("[the file's system message replaces the one that you gave]")
        self.n_forgotten = 0
        is_answered = not self.turns or self.turns[-1][-1]["role"] != "user"
        if is_answered and not self._fits(_ANY_QUESTION, 0, self._n_ctx):
            self.n_forgotten = min(n_forgotten, len(self.turns))
        if self.n_forgotten:
            self._tell(
                f"[the context cannot hold it all: the model does not see the oldest {_turns(self.n_forgotten)}]"
            )

    def stop(self) -> None:
        """End the answer after the step that is running. A signal handler may call it."""
        self._is_stopped = True
        if self._running:
            self._running.requested_finish = "stop"

    def answer(self, question: Message, show: Show) -> list[Sequence]:
        """Answer a `user_message`, and return the sequences that it took.

        A message that is refused, or stopped before its answer has begun, leaves no trace in the history.
        """
        self._is_stopped = False
        # The question must fit by itself, since all earlier turns can be forgotten.
        alone = ChatRequest(messages=[*self._system_messages, question], needs_room=False)
        (answer,) = self._input_processor.chat(alone)
        answer.is_resumable = True
        parts: list[Part] = []

        def keep_and_show(new_parts: Iterable[Part]) -> None:
            listed = list(new_parts)
            parts.extend(listed)
            show(listed)

        sequences = self._generate(answer, question, keep_and_show)
        if not self._is_stopped or any(sequence.n_generated for sequence in sequences):
            content = "".join(part.text for part in parts if part.kind == "content")
            reply = {"role": "assistant", "content": content}
            if reasoning := "".join(part.text for part in parts if part.kind == "reasoning"):
                reply["reasoning_content"] = reasoning
            self.turns.append([question, reply])
            self._n_answers += 1
        return sequences

    def answer_again(self, show: Show) -> list[Sequence]:
        """Replace the last answer. It stays if no other comes."""
        if not self.turns or self.turns[-1][0]["role"] != "user":
            raise Error("there is no answer to give again")
        last_turn = self.turns.pop()
        self.n_forgotten = min(self.n_forgotten, len(self.turns))
        n_answers = self._n_answers
        try:
            return self.answer(last_turn[0], show)
        finally:
            if self._n_answers == n_answers:
                self.turns.append(last_turn)

    def _generate(self, answer: Answer, question: Message, show: Show) -> list[Sequence]:
        """Each time the context fills, forget old turns and go on in a new sequence. Return all the sequences."""
        max_tokens = self._input_processor.defaults.max_tokens
        sequences: list[Sequence] = []
        generated: list[int] = []
        while len(generated) != max_tokens and not self._is_stopped:
            has_turns = self.n_forgotten < len(self.turns)
            if has_turns and not self._fits(question, self.n_forgotten, self._n_ctx - 1 - len(generated)):
                self._forget_turns(question, len(generated))
                continue
            prompt = self._prompt(question, self.n_forgotten).followed_by(generated)
            if len(prompt) >= self._n_ctx:
                self._tell("\n[the answer fills the whole context; raise -c]")
                break
            n_left = None if max_tokens is None else max_tokens - len(generated)
            end_ids = self._input_processor.tokenizer.end_ids
            answer.sequence = Sequence(prompt, self._sampler, n_left, end_ids, answer.constraint)
            sequences.append(answer.sequence)
            generated += self._stream(answer, show)
            if answer.sequence.finish_reason != "length":
                return sequences
        show(answer.finish())
        return sequences

    def _stream(self, answer: Answer, show: Show) -> list[int]:
        """Run the answer's current sequence to its end, and return its tokens."""
        tokens: list[int] = []
        self._running = answer.sequence
        if self._is_stopped:  # The signal came just before the line above.
            self.stop()
        with closing(self._engine.stream([answer])) as deltas:
            for delta in deltas:
                tokens += delta.tokens
                show(delta.parts)
        return tokens

    def _request(self, question: Message, n_forgotten: int) -> ChatRequest:
        return ChatRequest(messages=[*self._system_messages, *chain.from_iterable(self.turns[n_forgotten:]), question])

    def _prompt(self, question: Message, n_forgotten: int) -> Prompt:
        return self._input_processor.chat_prompt(self._request(question, n_forgotten))

    def _fits(self, question: Message, n_forgotten: int, n_tokens: int) -> bool:
        """Whether the prompt has at most `n_tokens`. A loaded file may have megabytes, which are not tokenized."""
        text = self._input_processor.render(self._request(question, n_forgotten)).text
        if self._input_processor.tokenizer.surely_exceeds(text, self._n_ctx):
            return False
        return len(self._prompt(question, n_forgotten)) <= n_tokens

    def _forget_turns(self, question: Message, n_generated: int) -> None:
        """Forget the oldest turns until half the context is free.

        Freeing just enough would soon need repeating, and each time all remaining turns must be evaluated again.
        """
        room = self._n_ctx // 2 - n_generated
        counts = range(self.n_forgotten + 1, len(self.turns))
        count = 1 + bisect_left(counts, True, key=lambda n_forgotten: self._fits(question, n_forgotten, room))
        self.n_forgotten += count
        self._tell(f"\n[the context is full: forgot the oldest {_turns(count)}]")


def _turns(count: int) -> str:
    return f"{count} turns" if count > 1 else "turn"
