"""A model that is ready to generate: its cache, its drafts and its prompt cache, under one loop."""

from collections import abc
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from gguf_io import Progress
from host_os import available_memory
from sycl_backend import Error
from syclama.files import open_model_file
from syclama.generation import Loop, Scheduler, Sequence
from syclama.generation.drafts import ModelDrafter, NgramDrafter, check_same_vocabulary
from syclama.generation.scheduler import Drafter
from syclama.generation.sequence import new_seq_id
from syclama.llm.cache_file import CacheFile
from syclama.llm.embedder import Embedder
from syclama.llm.input_processor import InputProcessor
from syclama.model import Model
from syclama.options import Preferred
from syclama.placement import Devices, Placement
from syclama.runtime.fit import warn_if_untrained
from syclama.runtime.head import MtpDrafter
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.model_settings import require_generation, settings_for
from syclama.runtime.settings import ContextSettings
from syclama.sampling import Sampler


@dataclass(frozen=True)
class Command:
    """What a command adds to its use of an `LLM`."""

    tell: Callable[[str], None] = lambda line: None
    progress: Callable[[], AbstractContextManager[Progress]] = lambda: nullcontext(lambda what, done, total: None)
    vet: Callable[[InputProcessor], object] = lambda input_processor: None  # may refuse before any weight is read
    # The one prompt that will come. No memory is then set aside for others, and the prompt cache is for it alone.
    only_prompt: abc.Sequence[int] | None = None


def _host_bytes(cache_ram: int, memory_plan: MemoryPlan) -> int:
    """For sequences that lose their pages."""
    if isinstance(cache_ram, Preferred):
        sizes = (
            own.unloaded_bytes + own.kv_bytes + own.workspace_bytes
            for own in memory_plan.per_device
            if not own.facts.hardware.discrete
        )
        return 0 if memory_plan.shard.size > 1 else min(cache_ram << 20, max(available_memory() - sum(sizes), 0) // 4)
    if cache_ram and memory_plan.shard.size > 1:
        raise Error("--cache-ram cannot be combined with several ranks")
    return cache_ram << 20 if cache_ram >= 0 else 1 << 62


class Engine:
    """Sets up all that an `LLM` runs on, and takes its jobs."""

    def __init__(self, model: Model, asked: Mapping[str, Any], command: Command) -> None:
        self.model, self.command = model, command
        self.only_sequences: abc.Sequence[Sequence] = ()  # that of `only_prompt`, once it is submitted
        n_slots = asked["n_parallel"] if command.only_prompt is None else 0
        with command.progress() as report:
            draft = None if asked["model_draft"] is None else open_model_file(asked["model_draft"], progress=report)
            memory_plan = model.plan_memory(settings := settings_for(model.network, asked, n_slots, draft), report)
        if draft:
            check_same_vocabulary(model.network.weights.file, draft)
        self.input_processor = InputProcessor(memory_plan, model.tokenizer, asked)
        self.embedder = Embedder(self.input_processor, asked["pooling"], asked["embeddings"])
        if command.only_prompt is not None:
            self.input_processor.check(len(command.only_prompt), needs_room=False)
        command.vet(self.input_processor)
        host_bytes = _host_bytes(asked["cache_ram"], memory_plan)
        self.cache_file: CacheFile | None = None
        if asked["prompt_cache"]:
            self.cache_file = CacheFile(
                Path(asked["prompt_cache"]), memory_plan, asked["prompt_cache_ro"], command.tell
            )
        self._saves_on_close = command.only_prompt is None
        settings = settings.with_n_ctx(memory_plan.settings.n_ctx)
        drafter = self._drafter(settings, asked["draft_p_min"]) if settings.n_draft and not settings.head else None
        self.executor = model.new_executor(memory_plan)
        self._head = MtpDrafter(self.executor) if memory_plan.head else None
        self.loop = Loop(Scheduler(self.executor, self._head or drafter, host_bytes=host_bytes))
        warn_if_untrained(memory_plan, stacklevel=4)
        self._restored = new_seq_id()
        if self.cache_file:
            self._restore(self.cache_file)
        command.tell(f"device: {model.devices}")

    def _drafter(self, settings: ContextSettings, p_min: float) -> Drafter:
        """A draft model runs whole on rank 0's device."""
        if settings.draft is None:
            return NgramDrafter(settings.n_draft)
        require_generation(settings.draft)
        draft = Model(settings.draft, Devices(Placement((self.model.device,))))
        with self.command.progress() as report:
            memory_plan = draft.plan_memory(settings.for_draft(), report)
        return ModelDrafter(draft.new_executor(memory_plan), self.model.n_vocab, settings.n_draft, p_min)

    def _restore(self, cache_file: CacheFile) -> None:
        only_prompt = self.command.only_prompt
        tokens = cache_file.restore(self.executor, self._restored, self._head, only_prompt)
        if only_prompt is not None:
            cache_file.tell_reuse(len(tokens))
        elif tokens:
            self.loop.scheduler.prefixes.keep(self._restored, tokens)

    def _save_after_prefill(self, sequence: Sequence, cache_file: CacheFile) -> None:
        def save() -> None:
            began = perf_counter()
            cache_file.save(self.executor, sequence.seq_id, sequence.tokens, self._head)
            seconds = perf_counter() - began
            # Saving is no part of the job's speed.
            sequence.times = {moment: at + seconds for moment, at in sequence.times.items()}

        sequence.on_prefilled = save

    def submit(self, sequences: abc.Sequence[Sequence]) -> None:
        if self.command.only_prompt is not None:
            (sequence,) = self.only_sequences = sequences
            sequence.seq_id = self._restored
            if self.cache_file and self.executor.length(sequence.seq_id) < sequence.n_prompt - 1:
                self._save_after_prefill(sequence, self.cache_file)
        self.loop.submit(sequences)

    def save_prefix(self, tokens: abc.Sequence[int]) -> Sequence:
        """Prefill `tokens` and save them to the prompt cache, which then takes nothing else. Return the finished job.

        A recurrent or windowed model cannot go back in a saved sequence. A document that several questions will
        follow must therefore be saved before the first of them.
        """
        assert self.cache_file
        sequence = Sequence(tokens, Sampler(), max_tokens=0)
        self._save_after_prefill(sequence, self.cache_file)
        self._saves_on_close = False
        self.loop.submit([sequence])
        with self.command.progress() as report:
            while self.loop.step_unless(lambda: sequence.finish_reason):
                report("reading", sequence.n_evaluated, sequence.n_prompt)
        if sequence.error:
            raise sequence.error
        return sequence

    def _save_latest(self) -> None:
        kept = self.loop.scheduler.prefixes.kept
        if self.cache_file and self._saves_on_close and kept:
            seq_id, tokens = list(kept.items())[-1]
            self.cache_file.save(self.executor, seq_id, tokens.tolist(), self._head)

    def close(self, error: Exception) -> None:
        """Unfinished and later jobs fail with `error`."""
        self.loop.close(error, self._save_latest)
        for runner in self.executor.runners:
            runner.device.wait()
