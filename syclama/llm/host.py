"""A model that is ready to generate: its cache, its drafts and its prompt cache, under one loop."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

from gguf_io import Progress
from host_os import available_memory
from sycl_backend import Error
from syclama.files import open_model_file
from syclama.generation import Job, Loop, Scheduler
from syclama.generation.drafts import ModelDrafter, NgramDrafter, check_same_vocabulary
from syclama.generation.job import new_sequence
from syclama.generation.scheduler import Drafter
from syclama.llm.cache_file import CacheFile
from syclama.llm.reader import Reader
from syclama.llm.responder import Responder
from syclama.model import Model
from syclama.options import Preferred
from syclama.placement import Devices, Placement
from syclama.runtime.fit import warn_if_untrained
from syclama.runtime.head import Head
from syclama.runtime.layout import Layout
from syclama.runtime.purpose import require_generation, settings_for
from syclama.runtime.settings import Settings
from syclama.sampling import Sampler


@dataclass(frozen=True)
class Command:
    """What a command adds to its use of an `LLM`."""

    tell: Callable[[str], None] = lambda line: None
    progress: Callable[[], AbstractContextManager[Progress]] = lambda: nullcontext(lambda what, done, total: None)
    vet: Callable[[Responder], object] = lambda responder: None  # may refuse before any weight is read
    # The one prompt that will come. No memory is then set aside for others, and the prompt cache is for it alone.
    only_prompt: Sequence[int] | None = None


def _host_bytes(cache_ram: int, layout: Layout) -> int:
    """For sequences that lose their pages."""
    if isinstance(cache_ram, Preferred):
        sizes = (
            own.unloaded_bytes + own.kv_bytes + own.workspace_bytes for own in layout.in_order if not own.facts.discrete
        )
        return 0 if layout.share.size > 1 else min(cache_ram << 20, max(available_memory() - sum(sizes), 0) // 4)
    if cache_ram and layout.share.size > 1:
        raise Error("--cache-ram cannot be combined with several ranks")
    return cache_ram << 20 if cache_ram >= 0 else 1 << 62


class Host:
    """Sets up all that an `LLM` runs on, and takes its jobs."""

    def __init__(self, model: Model, asked: Mapping[str, Any], command: Command) -> None:
        self.model, self.command = model, command
        self.only_jobs: Sequence[Job] = ()  # that of `only_prompt`, once it is submitted
        n_slots = asked["n_parallel"] if command.only_prompt is None else 0
        with command.progress() as report:
            draft = None if asked["model_draft"] is None else open_model_file(asked["model_draft"], progress=report)
            layout = model._layout(settings := settings_for(model._network, asked, n_slots, draft), report)
        if draft:
            check_same_vocabulary(model._network.weights.file, draft)
        self.responder = Responder(layout, model._tokenizer, asked)
        self.reader = Reader(self.responder, asked["pooling"], asked["embeddings"])
        if command.only_prompt is not None:
            self.responder.check(len(command.only_prompt), needs_room=False)
        command.vet(self.responder)
        host_bytes = _host_bytes(asked["cache_ram"], layout)
        self.cache_file: CacheFile | None = None
        if asked["prompt_cache"]:
            self.cache_file = CacheFile(Path(asked["prompt_cache"]), layout, asked["prompt_cache_ro"], command.tell)
        self._saves_on_close = command.only_prompt is None
        settings = settings.holding(layout.settings.n_ctx)
        drafter = self._drafter(settings, asked["draft_p_min"]) if settings.n_draft and not settings.head else None
        self.engine = model._engine(layout)
        self._head = Head(self.engine) if layout.head else None
        self.loop = Loop(Scheduler(self.engine, self._head or drafter, host_bytes=host_bytes))
        warn_if_untrained(layout, stacklevel=4)
        self._restored = new_sequence()
        if self.cache_file:
            self._restore(self.cache_file)
        command.tell(f"device: {model._devices}")

    def _drafter(self, settings: Settings, p_min: float) -> Drafter:
        """A draft model runs whole on rank 0's device."""
        if settings.draft is None:
            return NgramDrafter(settings.n_draft)
        require_generation(settings.draft)
        draft = Model(settings.draft, Devices(Placement((self.model._device,))))
        with self.command.progress() as report:
            layout = draft._layout(settings.for_draft(), report)
        return ModelDrafter(draft._engine(layout), self.model.n_vocab, settings.n_draft, p_min)

    def _restore(self, cache_file: CacheFile) -> None:
        only_prompt = self.command.only_prompt
        tokens = cache_file.restore(self.engine, self._restored, self._head, only_prompt)
        if only_prompt is not None:
            cache_file.tell_reuse(len(tokens))
        elif tokens:
            self.loop.scheduler.prefixes.keep(self._restored, tokens)

    def _save_after_prefill(self, job: Job, cache_file: CacheFile) -> None:
        def save() -> None:
            began = perf_counter()
            cache_file.save(self.engine, job.seq, job.tokens, self._head)
            seconds = perf_counter() - began
            # Saving is no part of the job's speed.
            job.times = {moment: at + seconds for moment, at in job.times.items()}

        job.on_prompt = save

    def submit(self, jobs: Sequence[Job]) -> None:
        if self.command.only_prompt is not None:
            (job,) = self.only_jobs = jobs
            job.seq = self._restored
            if self.cache_file and self.engine.length(job.seq) < job.n_prompt - 1:
                self._save_after_prefill(job, self.cache_file)
        self.loop.submit(jobs)

    def save_prefix(self, tokens: Sequence[int]) -> Job:
        """Prefill `tokens` and save them to the prompt cache, which then takes nothing else. Return the finished job.

        A recurrent or windowed model cannot go back in a saved sequence. A document that several questions will
        follow must therefore be saved before the first of them.
        """
        assert self.cache_file
        job = Job(tokens, Sampler(), max_tokens=0)
        self._save_after_prefill(job, self.cache_file)
        self._saves_on_close = False
        self.loop.submit([job])
        with self.command.progress() as report:
            while self.loop.step_unless(lambda: job.ending):
                report("reading", job.n_evaluated, job.n_prompt)
        if job.error:
            raise job.error
        return job

    def _save_latest(self) -> None:
        kept = self.loop.scheduler.prefixes.kept
        if self.cache_file and self._saves_on_close and kept:
            seq, tokens = list(kept.items())[-1]
            self.cache_file.save(self.engine, seq, tokens.tolist(), self._head)

    def close(self, error: Exception) -> None:
        """Unfinished and later jobs fail with `error`."""
        self.loop.close(error, self._save_latest)
        for runner in self.engine.runners:
            runner.device.wait()
