"""The engine: one model with its KV cache, serving any number of requests in shared batches.

`LLM`, the commands and the server all use it in the same way:

1. `input_processor` or `embedder` turns a request into sequences, or refuses it.
2. `add` queues the sequences, and `step` runs one batch for all that are queued. The engine has no thread of its own:
   whichever caller is waiting takes the next step. `stream` and `run` do both until a request has finished.
3. `cancel` ends sequences early, `stats` reports, and `close` ends everything.
"""

from collections import abc, deque
from collections.abc import Callable, Generator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter
from typing import Self

from gguf_io import Progress
from host_os import available_memory
from sycl_backend import Error
from syclama.devices import Devices
from syclama.files import open_model_file
from syclama.generation import Loop, Prompt, Sequence
from syclama.generation.drafter import Drafter
from syclama.generation.drafters import DFlashDrafter, ModelDrafter, MtpDrafter, NgramDrafter, check_same_vocabulary
from syclama.llm.answer import Answer, Delta
from syclama.llm.cache_file import CacheFile
from syclama.llm.cache_folder import CacheFolder, names_folder
from syclama.llm.embedder import Embedder
from syclama.llm.input_processor import InputProcessor
from syclama.model import Model
from syclama.options import LLMOptions, UpTo
from syclama.placement import Placement
from syclama.runtime.fit import warn_if_untrained
from syclama.runtime.kv_cache import new_seq_id
from syclama.runtime.memory_plan import MemoryPlan
from syclama.runtime.model_settings import require_generation, settings_for
from syclama.runtime.settings import ContextSettings
from syclama.sampling import Sampler

CLOSED = "this LLM is closed"
NO_LIMIT = 1 << 62


@dataclass(frozen=True)
class Frontend:
    """How the engine speaks to the user of a command. By default it is silent, as a library should be."""

    tell: Callable[[str], None] = lambda line: None
    progress: Callable[[], AbstractContextManager[Progress]] = lambda: nullcontext(lambda what, done, total: None)
    # It may raise an error before any weight is read, for example if the model has no chat template.
    check_model: Callable[[InputProcessor], object] = lambda input_processor: None


@dataclass(frozen=True)
class EngineStats:
    """A snapshot of the engine's work, which any thread may take."""

    totals: Mapping[str, int]  # These count tokens, preemptions and cached experts since the start.
    running: list[Sequence]
    host_cache_bytes: int  # This much host memory holds sequences that lost their place on the device.


class Engine:
    """Sets up a model's cache, drafter and prompt cache, and runs sequences on them. Any thread may call it."""

    def __init__(
        self,
        model: Model,
        options: LLMOptions,
        frontend: Frontend | None = None,
        only_prompt: abc.Sequence[int] | None = None,
    ) -> None:
        """Everything that can be refused is checked before the first weight is read.

        `syclama run` knows its `only_prompt`. No memory is then set aside for other sequences, and the prompt cache
        is restored and saved for that prompt alone.
        """
        self.model = model
        self._frontend = frontend or Frontend()
        self._only_prompt = only_prompt

        self.memory_plan = self._plan(options)
        self.input_processor = InputProcessor(self.memory_plan, model.tokenizer, options)
        self.embedder = Embedder(self.input_processor, options.pooling, options.embeddings)
        if only_prompt is not None:
            self.input_processor.check(len(only_prompt), needs_room=False)
        self._frontend.check_model(self.input_processor)
        self.max_host_cache_bytes = _host_cache_limit(options.cache_ram, self.memory_plan)
        self.cache_file: CacheFile | None = None
        self._cache_folder: CacheFolder | None = None
        if options.prompt_cache and names_folder(options.prompt_cache):
            # One folder serves all of a server's models, and an embedding model has nothing to keep in it.
            if model.network.generates:
                size_mib = options.prompt_cache_size
                self._cache_folder = CacheFolder(
                    options.prompt_cache, size_mib, options.prompt_cache_ro, self.memory_plan
                )
        elif options.prompt_cache:
            path = Path(options.prompt_cache)
            self.cache_file = CacheFile(path, self.memory_plan, options.prompt_cache_ro, self._frontend.tell)
        self._saves_on_close = only_prompt is None

        drafter: Drafter | None = None
        settings = self.memory_plan.settings
        if settings.n_draft and not settings.head:
            drafter = self._new_drafter(settings, options.draft_p_min)
        self.executor = model.new_executor(self.memory_plan)
        self.cache = self.executor.cache
        if self.memory_plan.head:
            drafter = DFlashDrafter(self.executor) if settings.tapped_layers else MtpDrafter(self.executor)
        self.draft_source = drafter.name if drafter else None  # This says in a word or two where drafts come from.
        self.loop = Loop(self.executor, drafter, self.max_host_cache_bytes, self.executor.image_encoder)
        warn_if_untrained(self.memory_plan, stacklevel=4)
        self._restored_seq_id = new_seq_id()
        if self.cache_file:
            self._restore(self.cache_file)
        if self._cache_folder:
            self._cache_folder.attach(self.cache, self._frontend.tell)
        self._frontend.tell(f"device: {model.devices}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def is_busy(self) -> bool:
        """Whether any sequence is waiting or running."""
        return self.loop.busy

    def add(self, sequences: abc.Sequence[Sequence]) -> None:
        """Queue the sequences of one request. They have one fair share of the engine between them."""
        if self._only_prompt is not None:
            (sequence,) = sequences
            sequence.seq_id = self._restored_seq_id
            if self.cache_file and self.cache.length(sequence.seq_id) < sequence.n_prompt - 1:
                self._save_after_prefill(sequence, self.cache_file)
        self.loop.submit(sequences)

    def step(self) -> None:
        """Run one batch for all sequences, or wait for the batch that another thread is running."""
        self.loop.step_unless(lambda: False)

    def cancel(self, sequences: abc.Sequence[Sequence]) -> None:
        """End the sequences of one request now, or after the step that is running."""
        if not sequences:
            return
        sequences[0].group.is_abandoned = True  # This comes first, since Ctrl-C can interrupt the call below.
        if not all(sequence.finish_reason for sequence in sequences):
            self.loop.cancel(sequences)

    def stream(self, answers: abc.Sequence[Answer]) -> Generator[Delta, None, None]:
        """Generate the answers of one request, and yield their deltas. Closing the generator cancels them."""
        if not answers:
            return
        sequences = [answer.sequence for answer in answers]
        arrived = deque[Delta]()
        for choice, answer in enumerate(answers):
            answer.connect(choice, arrived.append)
        n_unfinished = len(sequences)
        try:
            self.add(sequences)
            self._step_until(lambda: arrived, showing=sequences[0])
            while n_unfinished:
                self._step_until(lambda: arrived)
                delta = arrived.popleft()
                if delta.finish is not None:
                    if error := sequences[delta.choice].error:
                        raise error
                    n_unfinished -= 1
                yield delta
        except BaseException:
            sequences[0].group.is_abandoned = True  # Even the call below can be interrupted before it starts.
            self.cancel(sequences)
            raise

    def run(self, sequences: abc.Sequence[Sequence]) -> None:
        """Run the sequences of one request to their end. Each keeps its own result or error."""
        if not sequences:
            return
        try:
            self.add(sequences)
            for sequence in sequences:
                self._step_until(lambda: sequence.finish_reason, showing=sequence)  # noqa: B023 - It is called at once.
        except BaseException:
            sequences[0].group.is_abandoned = True  # Even the call below can be interrupted before it starts.
            self.cancel(sequences)
            raise

    def stats(self) -> EngineStats:
        totals = {f"expert_cache_{name}": count for name, count in self.executor.expert_totals.items()}
        return EngineStats({**self.loop.counters, **totals}, self.loop.running, self.cache.host_bytes_used)

    def count_pages(self) -> dict[str, int]:
        """Count the cache's pages that are active, cached for reuse, and free. Call it between steps."""
        return self.cache.page_usage(self.loop.running)._asdict()

    def save_prefix(self, prompt: Prompt) -> Sequence:
        """Prefill `prompt` and save it to the prompt cache, which is not saved again. Return their sequence.

        A recurrent or windowed model cannot go back in a saved sequence. A document that several questions will
        follow must therefore be saved before the first of them.
        """
        assert self.cache_file
        sequence = Sequence(prompt, Sampler(), max_tokens=0)
        self._save_after_prefill(sequence, self.cache_file)
        self._saves_on_close = False
        self.run([sequence])
        if sequence.error:
            raise sequence.error
        return sequence

    def abort(self, error: Exception) -> None:
        """Fail all unfinished and later sequences with `error`."""
        self.loop.close(error)

    def close(self) -> None:
        """Fail all unfinished and later sequences, save the prompt cache, and wait for the devices."""
        self.loop.close(Error(CLOSED), self._save_latest)
        if self._cache_folder:
            self._cache_folder.close()
        for runner in self.executor.runners:
            runner.device.wait()

    def _step_until(self, is_done: Callable[[], object], showing: Sequence | None = None) -> None:
        """Take steps until `is_done`, and meanwhile show the progress of the prefill of `showing`."""
        if showing is None:
            while self.loop.step_unless(is_done):
                pass
            return
        with self._frontend.progress() as report:
            while self.loop.step_unless(is_done):
                _report_images(report, showing)
                report(f"prompt of {showing.n_prompt} tokens", showing.n_evaluated, showing.n_prompt)

    def _plan(self, options: LLMOptions) -> MemoryPlan:
        """Place the model, if that is still open, and return the plan of what fits."""
        network = self.model.network
        draft_file = None
        with self._frontend.progress() as report:
            if options.model_draft is not None:
                draft_file = open_model_file(options.model_draft, progress=report)
            is_lone_sequence = self._only_prompt is not None
            # A lone prompt is made of tokens, so it has no image.
            image_encoder = None if is_lone_sequence else self.model.open_projector(options, report)
            settings = settings_for(network, options, draft_file, image_encoder, is_lone_sequence)
            memory_plan = self.model.plan_memory(self.model.fit(settings), report)
        if draft_file:
            check_same_vocabulary(network.weights.file, draft_file)
        return memory_plan

    def _new_drafter(self, settings: ContextSettings, p_min: float) -> Drafter:
        """A draft model runs whole on rank 0's device. With none, drafts come from n-grams."""
        if settings.draft is None:
            return NgramDrafter(settings.n_draft)
        require_generation(settings.draft)
        draft_model = Model(settings.draft, Devices(Placement((self.model.device,))))
        with self._frontend.progress() as report:
            memory_plan = draft_model.plan_memory(settings.for_draft(), report)
        return ModelDrafter(draft_model.new_executor(memory_plan), self.model.network, settings.n_draft, p_min)

    def _restore(self, cache_file: CacheFile) -> None:
        keys = cache_file.restore(self.executor, self._restored_seq_id, self._only_prompt)
        if self._only_prompt is not None:
            cache_file.tell_reuse(len(keys))
        elif keys:
            self.cache.keep_prefix(self._restored_seq_id, keys)

    def _save_after_prefill(self, sequence: Sequence, cache_file: CacheFile) -> None:
        def save() -> None:
            began = perf_counter()
            cache_file.save(self.executor, sequence.seq_id, sequence.keys())
            seconds = perf_counter() - began
            # The time of saving does not count against the sequence's speed.
            sequence.times = {moment: at + seconds for moment, at in sequence.times.items()}

        sequence.on_prefilled = save

    def _save_latest(self) -> None:
        latest = self.cache.latest_prefix()
        if self.cache_file and self._saves_on_close and latest:
            seq_id, keys = latest
            self.cache_file.save(self.executor, seq_id, keys)


def _report_images(report: Progress, sequence: Sequence) -> None:
    """Show how far the encoder is with the images that the cache did not have."""
    if sequence.n_cached is None:
        return
    spans = sequence.prompt.images_between(sequence.n_cached, sequence.n_prompt)
    if spans:
        n_ready = max(sequence.n_encoded, sequence.n_evaluated)
        n_done = sum(span.n_tokens for span in spans if span.end <= n_ready)
        report("encoding images", n_done, sum(span.n_tokens for span in spans))


def _host_cache_limit(cache_ram: int | UpTo, memory_plan: MemoryPlan) -> int:
    """Return the bytes of host memory for sequences that lose their place on the device. `cache_ram` is in MiB."""
    has_ranks = memory_plan.shard.size > 1
    if isinstance(cache_ram, UpTo):
        if has_ranks:
            return 0
        on_host = [plan for plan in memory_plan.per_device if not plan.facts.hardware.discrete]
        needed = sum(plan.unloaded_bytes + plan.kv_bytes + plan.workspace_bytes for plan in on_host)
        spare = max(available_memory() - needed, 0)
        return min(cache_ram.most << 20, spare // 4)
    if cache_ram and has_ranks:
        raise Error("--cache-ram cannot be combined with several ranks; leave it out")
    return NO_LIMIT if cache_ram < 0 else cache_ram << 20
