"""Counts what the host reads from a device with the GPU kernels, and how often it waits for the device."""

from collections import Counter
from contextlib import contextmanager
from dataclasses import replace
from itertools import islice
from unittest import mock

import numpy as np

import syclama
from sycl_backend.opencl_commands import OpenClEvent
from syclama.context import Context
from syclama.files import open_model_file
from syclama.generation import Prompt, Sequence
from syclama.generation.core import EngineCore
from syclama.generation.drafters import DFlashDrafter, ModelDrafter, MtpDrafter
from syclama.options import LLMOptions
from syclama.runtime.model_settings import settings_for
from syclama.runtime.pending import PendingLogits
from syclama.sampling import Sampler

_N_STEPS = 70  # These cross a page of the cache.


@contextmanager
def counting_traffic(device):
    """Yield a counter of "bytes" and "waits". A wait counts even if the device has finished, as it has in a dry run."""
    counts = Counter()
    commands = device.commands
    copy = commands.copy
    finish = commands.finish
    wait = OpenClEvent.wait

    def counted_copy(target, source, nbytes):
        if type(target.buffer.allocation).__name__ == "MemoryUSMHost":
            counts["bytes"] += nbytes
        return copy(target, source, nbytes)

    def counted(action):
        def call(*arguments):
            counts["waits"] += 1
            counts["bytes before waiting"] = counts["bytes"]
            action(*arguments)

        return call

    with (
        mock.patch.multiple(commands, copy=counted_copy, finish=counted(finish)),
        mock.patch.object(OpenClEvent, "wait", counted(wait)),
    ):
        yield counts


@contextmanager
def _made_up_results(are_guesses_right):
    """Replace what a dry run reads, which means nothing, once it has been read. The model is then sure of token 5."""
    candidates_of = PendingLogits._candidates

    def made_up(pending, row, result):
        read = candidates_of(pending, row, result)
        k = len(read.tokens)
        first = 5 if k > 1 or are_guesses_right else 6  # Only a guess has one candidate.
        logits = -20 * np.arange(k, dtype=np.float32)

        def read_row():
            return np.where(np.arange(read.row.size) == first, 0, -20).astype(np.float32)

        tokens = first + np.arange(k)
        return replace(read, tokens=tokens, logits=logits, log_sum_exp=0.0, predicted=first, read_row=read_row)

    with mock.patch.object(PendingLogits, "_candidates", made_up):
        yield


def _executor(model, spec_type="none", draft_file=None, draft_max=3):
    sizes = {"n_ctx": 512, "n_ubatch": 8, "draft_max": draft_max, "type_k": "q8_0", "type_v": "q8_0"}
    options = LLMOptions.from_keywords(sizes | {"spec_type": spec_type})
    return model.new_executor(model.plan_memory(settings_for(model.network, options, draft_file)))


def _engine_steps(executor, drafter=None, **sampling):
    core = EngineCore(executor, drafter)
    core.draft_length = None  # It would choose lengths by times, which mean nothing either.
    sequence = Sequence(Prompt([1]), Sampler(**sampling))
    core.add(sequence)
    core.step()
    for _ in range(_N_STEPS):
        before = len(sequence.tokens), sequence.n_drafted
        with counting_traffic(executor.device) as counts:
            core.step()
        counts["tokens"] = len(sequence.tokens) - before[0]
        counts["drafted"] = sequence.n_drafted - before[1]
        counts["ahead"] = executor.cache.length(sequence.seq_id) - (len(sequence.tokens) - 1)
        yield counts


def _context_steps(executor):
    context = Context(executor, end_ids=tuple)
    tokens = context.generate([1])
    next(tokens)
    for _ in range(_N_STEPS):
        with counting_traffic(executor.device) as counts:
            next(tokens)
        counts["tokens"] = 1
        counts["ahead"] = executor.cache.length() - (len(context.tokens) - 1)
        yield counts


def block_drafter_steps(path, drafter_path):
    """Return the counts of each decode step with a DFlash drafter that is right, and the bytes that they allocated."""
    executor = _executor(syclama.load(path), "draft-dflash", open_model_file(drafter_path), draft_max=15)
    drafter = DFlashDrafter(executor)
    before = executor.device.allocated_bytes
    with _made_up_results(True):
        steps = list(islice(_engine_steps(executor, drafter), 20))
    return steps, executor.device.allocated_bytes - before


def decode_steps(path):
    """Generate in each way, inside a dry run. Return the counts of each decode step."""
    model = syclama.load(path)
    steps = {}
    with _made_up_results(True):
        steps["context"] = list(_context_steps(_executor(model)))
        steps["engine"] = list(_engine_steps(_executor(model)))
        steps["top-k 0"] = [next(_engine_steps(_executor(model), top_k=0))]
    for guesses in ("right", "wrong"):
        with _made_up_results(guesses == "right"):
            executor = _executor(model, "draft-mtp")
            steps[f"{guesses} head"] = list(_engine_steps(executor, MtpDrafter(executor)))
            drafter = ModelDrafter(_executor(model), model.network, 3, min_probability=0.5)
            steps[f"{guesses} model"] = list(_engine_steps(_executor(model, "ngram"), drafter))
    return steps
