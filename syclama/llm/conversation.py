"""A conversation that keeps within its context by forgetting its oldest turns."""

from collections.abc import Callable, Iterable

from gguf_io import Progress
from sycl_backend import Error
from syclama.chat import Message, Part
from syclama.chat.template import RenderedPrompt
from syclama.generation import Sequence
from syclama.llm.llm import LLM
from syclama.llm.output import OutputProcessor
from syclama.llm.request import ChatRequest


class Conversation:
    def __init__(self, llm: LLM, system: str | None) -> None:
        self._loop, self._input_processor, self._tell = (
            llm._engine.loop,
            llm._engine.input_processor,
            llm._engine.command.tell,
        )
        self._template, self._tokenizer, self._n_ctx = (
            self._input_processor.template,
            self._input_processor.tokenizer,
            self._input_processor.n_ctx,
        )
        self._sampler, self._max_tokens = (
            self._input_processor.sampler(self._input_processor.defaults),
            self._input_processor.defaults["max_tokens"],
        )
        self._opening: list[Message] = [{"role": "system", "content": system}] if system else []
        self.turns: list[Message] = []  # a question and its answer, in turn
        self._stopped, self._n_answers = False, 0

    def stop(self) -> None:
        """End the answer after the step that is running. A signal handler may call it."""
        self._stopped = True

    def _rendered(self, messages: list[Message]) -> RenderedPrompt:
        return self._template.render(
            [*self._opening, *messages], None, self._input_processor.variables_of(ChatRequest(messages=messages))
        )

    def _prompt(self, question: Message, n_dropped: int = 0) -> list[int]:
        return self._template.tokenize(self._rendered([*self.turns[2 * n_dropped :], question]))

    def _make_room(self, question: Message, begun: list[int]) -> bool:
        """All that is left must be evaluated again, so it frees half the context, and not just enough."""
        if not self.turns:
            return False
        counts = range(1, len(self.turns) // 2 + 1)
        fitting = (count for count in counts if len(self._prompt(question, count)) + len(begun) <= self._n_ctx // 2)
        count = next(fitting, counts[-1])
        del self.turns[: 2 * count]
        self._tell(f"\n[the context is full: forgot the oldest {f'{count} turns' if count > 1 else 'turn'}]")
        return True

    def answer(self, text: str, show: Callable[[Iterable[Part]], None], report: Progress) -> list[Sequence]:
        """Returns its jobs. A message that is refused, or stopped before any answer, leaves no trace."""
        question, self._stopped = {"role": "user", "content": text}, False
        self._input_processor.refuse_if_huge("\n".join(message["content"] for message in (*self._opening, question)))
        self._input_processor.check(len(self._prompt(question, len(self.turns))), needs_room=False)
        rules = self._input_processor.reply_rules(
            ChatRequest(messages=[question]), self._template, self._rendered([question])
        )
        constraint = self._input_processor.constraint(rules)
        output = OutputProcessor(self._tokenizer.stream(self._template.visible_tokens), self._input_processor.stops)
        output.follow(rules)
        sequences: list[Sequence] = []
        parts: list[Part] = []
        begun: list[int] = []

        def take(new: Iterable[Part]) -> None:
            parts.extend(new := list(new))
            show(new)

        def on_token(token: int, logits: object) -> bool:
            begun.append(token)
            take(output.push(token))
            return output.is_done

        while len(begun) != self._max_tokens and not self._stopped:
            if len(prompt := self._prompt(question) + begun) < self._n_ctx:
                limit = None if self._max_tokens is None else self._max_tokens - len(begun)
                sequences.append(
                    sequence := Sequence(prompt, self._sampler, limit, self._tokenizer.end_ids, constraint)
                )
                sequence.on_token = on_token
                if self._run(sequence, report) != "length":
                    break
            elif not self._make_room(question, begun):
                self._tell("\n[the answer fills the whole context; raise -c]")
                break
        take(output.finish(is_whole=bool(sequences) and sequences[-1].finish_reason == "stop" and not self._stopped))
        if begun or not self._stopped:
            content = "".join(part.text for part in parts if part.kind == "content")
            self.turns += [question, {"role": "assistant", "content": content}]
            self._n_answers += 1
        return sequences

    def answer_again(self, show: Callable[[Iterable[Part]], None], report: Progress) -> list[Sequence]:
        """In place of the last answer, which stays if no other comes."""
        if not self.turns:
            raise Error("there is no answer to give again")
        last, self.turns, n_answers = self.turns[-2:], self.turns[:-2], self._n_answers
        try:
            return self.answer(last[0]["content"], show, report)
        finally:
            self.turns += last * (self._n_answers == n_answers)

    def _run(self, sequence: Sequence, report: Progress) -> str | None:
        self._loop.submit([sequence])
        while self._loop.step_unless(lambda: sequence.finish_reason):
            if self._stopped:
                self._loop.cancel([sequence], "stop")
            elif not sequence.n_generated and not sequence.finish_reason:
                report("reading", sequence.n_evaluated, sequence.n_prompt)
        if sequence.error:
            raise sequence.error
        return sequence.finish_reason
