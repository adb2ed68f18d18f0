"""The conversation of `syclama chat`, which keeps within its context by forgetting its oldest turns."""

from collections import abc
from collections.abc import Callable, Iterable
from contextlib import closing

from sycl_backend import Error
from syclama.chat import Message, Part
from syclama.generation import Prompt, Sequence
from syclama.llm.answer import Answer
from syclama.llm.engine import Engine
from syclama.llm.request import ChatRequest

Show = Callable[[Iterable[Part]], None]


def user_message(text: str, images: abc.Sequence[bytes] = ()) -> Message:
    """Return a question, after the images that it is about. Each of those is a file's bytes."""
    if not images:
        return {"role": "user", "content": text}
    parts = [{"type": "image", "image": image} for image in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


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
        self._system_messages: list[Message] = [{"role": "system", "content": system}] if system else []
        self.turns: list[Message] = []  # Questions and their answers alternate here.
        self._running: Sequence | None = None
        self._is_stopped = False
        self._n_answers = 0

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
            self.turns += [question, {"role": "assistant", "content": content}]
            self._n_answers += 1
        return sequences

    def answer_again(self, show: Show) -> list[Sequence]:
        """Replace the last answer. It stays if no other comes."""
        if not self.turns:
            raise Error("there is no answer to give again")
        last_turn = self.turns[-2:]
        self.turns = self.turns[:-2]
        n_answers = self._n_answers
        try:
            return self.answer(last_turn[0], show)
        finally:
            if self._n_answers == n_answers:
                self.turns += last_turn

    def _generate(self, answer: Answer, question: Message, show: Show) -> list[Sequence]:
        """Each time the context fills, forget old turns and go on in a new sequence. Return all the sequences."""
        max_tokens = self._input_processor.defaults.max_tokens
        sequences: list[Sequence] = []
        generated: list[int] = []
        while len(generated) != max_tokens and not self._is_stopped:
            prompt = self._prompt(question).followed_by(generated)
            if len(prompt) >= self._n_ctx:
                if self.turns:
                    self._forget_turns(question, len(generated))
                    continue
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

    def _prompt(self, question: Message, n_forgotten: int = 0) -> Prompt:
        messages = [*self._system_messages, *self.turns[2 * n_forgotten :], question]
        return self._input_processor.chat_prompt(ChatRequest(messages=messages))

    def _forget_turns(self, question: Message, n_generated: int) -> None:
        """Forget the oldest turns until half the context is free.

        Freeing just enough would soon need repeating, and each time all remaining turns must be evaluated again.
        """
        n_turns = len(self.turns) // 2
        count = 1
        while count < n_turns and len(self._prompt(question, count)) + n_generated > self._n_ctx // 2:
            count += 1
        del self.turns[: 2 * count]
        forgotten = f"{count} turns" if count > 1 else "turn"
        self._tell(f"\n[the context is full: forgot the oldest {forgotten}]")
