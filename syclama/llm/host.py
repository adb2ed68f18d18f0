"""A model that is ready to generate: its cache, its drafts and its prompt cache, under one loop."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from gguf_io import Progress
from host_os import available_memory
from sycl_backend import Error
from syclama.files import open_model_file
from syclama.generation import Job, Loop, Scheduler
from syclama.generation.drafts import ModelDrafter, NgramDrafter, check_same_vocabulary
from syclama.generation.job import new_sequence
from syclama.generation.prefixes import common_length
from syclama.generation.scheduler import Drafter
from syclama.llm.reader import Reader
from syclama.llm.responder import Responder
from syclama.model import Model
from syclama.options import Preferred
from syclama.placement import Devices, Placement
from syclama.runtime import prompt_cache
from syclama.runtime.fit import warn_if_untrained
from syclama.runtime.head import Head
from syclama.runtime.layout import Layout
from syclama.runtime.purpose import require_generation, settings_for
from syclama.runtime.settings import Settings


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
        self.reader = Reader(self.responder, asked["pooling"])
        if command.only_prompt is not None:
            self.responder.check(len(command.only_prompt), needs_room=False)
        command.vet(self.responder)
        self._cache_file = Path(asked["prompt_cache"]) if asked["prompt_cache"] else None
        host_bytes = _host_bytes(asked["cache_ram"], layout)
        saved = self._open_prompt_cache()
        settings = settings.holding(layout.settings.n_ctx)
        drafter = self._drafter(settings, asked["draft_p_min"]) if settings.n_draft and not settings.head else None
        self.engine = model._engine(layout)
        self._head = Head(self.engine) if layout.head else None
        self.loop, self._restored = (
            Loop(Scheduler(self.engine, self._head or drafter, host_bytes=host_bytes)),
            new_sequence(),
        )
        warn_if_untrained(layout, stacklevel=4)
        if saved:
            self._restore(saved)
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

    def _open_prompt_cache(self) -> prompt_cache.PromptCache | None:
        path, layout = self._cache_file, self.responder.layout
        if path:
            require_generation(layout.network)
        if path and layout.share.size > 1:
            raise Error("--prompt-cache cannot be combined with several ranks")
        if path and not path.exists() and not path.parent.is_dir():
            raise Error(f"{path}: cannot write it: there is no folder {path.parent}")
        return prompt_cache.PromptCache(path, layout) if path and path.exists() else None

    def _restore(self, saved: prompt_cache.PromptCache) -> None:
        seq, only_prompt = self._restored, self.command.only_prompt
        length = min(common_length(saved.positions, np.arange(saved.length)), self.responder.n_ctx)
        if only_prompt is not None:
            length = min(length, common_length(saved.tokens, np.array(only_prompt[:-1])))
        saved.load(self.engine, seq, length, self._head)
        count = self.engine.length(seq)
        self.command.tell(f"prompt cache: {count} of its {saved.length} tokens restored from {self._cache_file}")
        if only_prompt is None:
            self.loop.scheduler.prefixes.keep(seq, saved.tokens.tolist())

    def _save(self, seq: Hashable, tokens: Sequence[int]) -> None:
        assert self._cache_file
        began, length = perf_counter(), self.engine.length(seq)
        prompt_cache.save(self._cache_file, self.engine, seq, tokens[:length], range(length), self._head)
        self.command.tell(f"prompt cache: {length} tokens saved to {self._cache_file}")
        for job in self.only_jobs:  # saving is no part of its speed
            job.times = {moment: at + perf_counter() - began for moment, at in job.times.items()}

    def submit(self, jobs: Sequence[Job]) -> None:
        if self.command.only_prompt is not None:
            (job,) = self.only_jobs = jobs
            job.seq = self._restored
            if self._cache_file and self.engine.length(job.seq) < job.n_prompt - 1:
                job.on_prompt = lambda: self._save(job.seq, job.tokens)
        self.loop.submit(jobs)

    def _save_latest(self) -> None:
        if self._cache_file and (kept := self.loop.scheduler.prefixes.kept):
            seq, tokens = list(kept.items())[-1]
            self._save(seq, tokens.tolist())

    def close(self, error: Exception) -> None:
        """Unfinished and later jobs fail with `error`."""
        self.loop.close(error, self._save_latest)
        for runner in self.engine.runners:
            runner.device.wait()
