"""A model that is ready to generate: its cache, its drafts and its prompt cache, under one loop."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any

import numpy as np

from gguf_io import GGUFFile, Progress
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
from syclama.placement import Devices, Placement
from syclama.runtime import prompt_cache
from syclama.runtime.fit import warn_if_untrained
from syclama.runtime.head import Head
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


class Host:
    def __init__(self, model: Model, asked: Mapping[str, Any], command: Command) -> None:
        self.model, self.command, self.saving_seconds = model, command, 0.0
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
        if (host_bytes := asked["cache_ram"] << 20 if asked["cache_ram"] >= 0 else 1 << 62) and layout.share.size > 1:
            raise Error("--cache-ram cannot be combined with several ranks")
        saved = self._open_prompt_cache()
        drafter = self._drafter(asked, settings, draft) if settings.n_draft and not settings.head else None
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

    def _drafter(self, asked: Mapping[str, Any], settings: Settings, file: GGUFFile | None) -> Drafter:
        """A draft model runs whole on rank 0's device."""
        if file is None:
            return NgramDrafter(settings.n_draft)
        devices = Devices(Placement((self.model._device,)))
        draft = Model(devices.describe(file), devices)
        require_generation(draft._network)
        with self.command.progress() as report:
            layout = draft._layout(replace(settings, n_slots=settings.n_sequences, n_draft=0), report)
        return ModelDrafter(draft._engine(layout), self.model.n_vocab, settings.n_draft, asked["draft_p_min"])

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
        self.saving_seconds += perf_counter() - began

    def submit(self, jobs: Sequence[Job]) -> None:
        if self.command.only_prompt is not None:
            (job,) = jobs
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
