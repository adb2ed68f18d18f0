"""Nobody waits for, or pays for, another's request beyond a fair share. Waits are counted in steps."""

import functools
import random
from dataclasses import dataclass, field

import numpy as np
import pytest

import syclama
from sycl_backend import ceil_div
from syclama.generation import Prompt, Sequence
from syclama.generation.drafter import SingleSequenceDrafter
from syclama.generation.pooling import PoolingSequence
from syclama.runtime.kv_cache.host_store import HostCopy
from syclama.sampling import Sampler
from tests.support.interrupts import assert_no_leaks, interrupted_at
from tests.support.models import greedy, random_tokens, transformers_logits, worst_nmse

N_UBATCH = 64
N_SLOTS = 4
PAGE = 64
# Prefill has a quarter of a batch at least, and each request in a slot has an equal share of that.
LEAST_SHARE = N_UBATCH // 4 // N_SLOTS
EXACT = {"type_k": "f32", "type_v": "f32"}


@pytest.fixture(scope="module")
def open_llm(family):
    load = functools.cache(lambda name: syclama.load(family(name)[0]))

    def make(name="qwen3moe", **given):
        usual = {"n_ctx": 1024, "n_ubatch": N_UBATCH, "n_parallel": N_SLOTS, "cache_ram": 0, "temperature": 0}
        return syclama.LLM(load(name), **usual | EXACT | given)

    return make


def answer(prompt, n_tokens):
    """Return a greedy sequence that keeps the logits of each of its tokens in `rows`."""
    sequence = Sequence(Prompt(prompt), Sampler(temperature=0), n_tokens)
    sequence.rows = []
    sequence.on_token = lambda token, logits: sequence.rows.append(logits.copy())
    return sequence


def submit(llm, *sequences):
    """Submit one request, and return its first sequence."""
    llm._engine.loop.submit(sequences)
    return sequences[0]


def steps_until(llm, done):
    n_steps = 0
    while llm._engine.loop.step_unless(done):
        n_steps += 1
        assert n_steps < 5000
    return n_steps


def finish_all(llm):
    steps_until(llm, lambda: not llm._engine.loop.busy)


def watch_batches(executor):
    """Return a list that gets each later batch's number of rows."""
    sizes = []
    forward = executor.forward

    def watched(batch, *results):
        forward(batch, *results)
        sizes.append(sum(len(each.tokens) for each in batch))

    executor.forward = watched
    return sizes


def assert_right(reference, sequence):
    expected = transformers_logits(reference, sequence.tokens)[sequence.n_prompt - 1 : -1]
    assert worst_nmse(np.stack(sequence.rows), expected) <= 1e-5


@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_a_text_to_embed_neither_waits_for_an_answer_nor_blocks_the_queue(open_llm, pooling):
    llm = open_llm()
    text = random_tokens(200)
    alone = submit(llm, PoolingSequence(Prompt(text), pooling))
    finish_all(llm)
    stream = submit(llm, answer([1, 2], 300))
    steps_until(llm, lambda: stream.n_generated)
    embedding = submit(llm, PoolingSequence(Prompt(text), pooling))
    short = submit(llm, answer([3, 4], 1))
    assert steps_until(llm, lambda: short.finish_reason) == 1
    assert 1 + steps_until(llm, lambda: embedding.finish_reason) == ceil_div(200 + 2, N_UBATCH // 4)
    assert worst_nmse(embedding.result, alone.result) <= 1e-5


def test_waiting_with_a_prefix_in_ram_costs_nothing(open_llm, family, monkeypatch):
    llm = open_llm(n_ctx=640, cache_ram=64)
    document = random_tokens(200)
    llm.complete(document, max_tokens=1)
    llm.complete(random_tokens(600, 1), max_tokens=1)  # It pushes the document out to RAM.
    restored = []
    restore = HostCopy.restore

    def record_and_restore(*arguments):
        restored.append(arguments)
        restore(*arguments)

    monkeypatch.setattr(HostCopy, "restore", record_and_restore)
    stream = submit(llm, answer(random_tokens(200, 2), 40))
    steps_until(llm, lambda: stream.n_generated)
    waiting = submit(llm, answer(document + random_tokens(250, 3), 2))
    short = submit(llm, answer([5], 1))
    steps_until(llm, lambda: stream.finish_reason)
    assert not restored and not waiting.n_evaluated and short.finish_reason
    finish_all(llm)
    assert len(restored) == 1 and waiting.n_cached == 200
    assert_right(family("qwen3moe")[1], waiting)


@pytest.mark.filterwarnings("ignore:the context of")
@pytest.mark.parametrize("n_ctx", [1088, 896], ids=["room for both", "the prompt will fill the pool"])
def test_a_short_request_passes_a_long_prompt(open_llm, n_ctx):
    llm = open_llm(n_ctx=n_ctx)
    sizes = watch_batches(llm._engine.executor)
    long = submit(llm, answer(random_tokens(880), 1))
    steps_until(llm, lambda: long.n_evaluated)
    short = submit(llm, answer([5], 1))
    assert steps_until(llm, lambda: short.finish_reason) == 1
    finish_all(llm)
    assert sizes == [N_UBATCH] * (881 // N_UBATCH) + [881 % N_UBATCH]


@pytest.mark.filterwarnings("ignore:the context of")
def test_a_large_batch_shrinks_while_another_request_generates(open_llm):
    llm = open_llm(n_ctx=4096, n_ubatch=4096)
    stream = submit(llm, answer([5], 3))
    steps_until(llm, lambda: stream.n_generated)
    sizes = watch_batches(llm._engine.executor)
    submit(llm, answer(random_tokens(2000), 1))
    finish_all(llm)
    assert sizes == [1 + 256, 1 + 256, 2000 - 512]


def test_a_request_that_does_not_fit_blocks_nobody_and_does_not_starve(open_llm, family):
    llm = open_llm(n_ctx=640)
    first = submit(llm, answer(random_tokens(100), 30))
    steps_until(llm, lambda: first.n_generated)
    large = submit(llm, answer(random_tokens(560, 1), 1))
    later = submit(llm, answer(random_tokens(10, 2), 150))
    assert steps_until(llm, lambda: later.n_generated) == 1
    steps_until(llm, lambda: first.finish_reason)
    assert not large.n_evaluated
    assert steps_until(llm, lambda: large.finish_reason) <= ceil_div(560, N_UBATCH // 4)
    finish_all(llm)
    assert_right(family("qwen3moe")[1], later)


@pytest.mark.parametrize("name", ["qwen3moe", "gemma4", "qwen35"])
def test_a_list_gives_up_slots_to_other_requests(open_llm, family, name):
    llm = open_llm(name)
    many = [answer(random_tokens(10, seed), 40) for seed in range(8)]
    submit(llm, *many)
    steps_until(llm, lambda: many[3].n_generated > 3)
    two = [answer([5], 10), answer([6], 10), answer([7], 10)]
    submit(llm, *two)
    assert steps_until(llm, lambda: two[0].n_generated) == 1
    assert [sequence.n_generated for sequence in two] == [1, 1, 0]  # Two requests have two slots each.
    finish_all(llm)
    for sequence in many[2:4]:
        assert_right(family(name)[1], sequence)
    assert_no_leaks(llm)


def test_lists_take_turns_with_one_slot(open_llm):
    llm = open_llm(n_parallel=1)
    submit(llm, *[answer([seed], 5) for seed in range(20)])
    short = submit(llm, answer([99], 1))
    assert steps_until(llm, lambda: short.finish_reason) == 5 + 1


def test_waiting_for_a_shared_prefix_blocks_nobody(open_llm):
    llm = open_llm()
    document = random_tokens(500)
    submit(llm, answer([*document, 1], 1))
    second = submit(llm, answer([*document, 2], 1))
    short = submit(llm, answer([5], 1))
    assert steps_until(llm, lambda: short.finish_reason) == 1
    finish_all(llm)
    assert second.n_cached == 500


def test_drafts_leave_prefill_its_share(open_llm):
    class Endless(SingleSequenceDrafter):
        def guess(self, sequence, limit):
            return [3] * limit

    llm = open_llm()
    llm._engine.loop.core.drafter = Endless()
    stream = submit(llm, answer([1, 2], 200))
    steps_until(llm, lambda: stream.n_generated)
    short = submit(llm, answer([5], 1))
    assert steps_until(llm, lambda: short.finish_reason) == 1


@pytest.mark.parametrize("name", ["qwen3moe", "qwen35"])
def test_a_draft_model_prefills_one_batch_a_step(open_llm, family, name):
    llm = open_llm(name, model_draft=family(name)[0], draft_max=3, draft_p_min=0)
    core = llm._engine.loop.core
    core.draft_length = None
    sizes = watch_batches(core.drafter.executor)
    sequence = submit(llm, answer(random_tokens(400), 30))
    while llm._engine.loop.step_unless(lambda: sequence.finish_reason):
        assert sum(sizes) <= N_UBATCH + 3
        sizes.clear()
    assert sequence.n_accepted == sequence.n_drafted > 0


def test_a_refused_batch_fails_only_the_sequence_that_is_refused(open_llm, monkeypatch):
    llm = open_llm()
    forward = llm._engine.executor.forward

    def refusing(batch, *results):
        if any(each.tokens[0] == 77 for each in batch):
            raise syclama.Error("this path cannot run")
        forward(batch, *results)

    monkeypatch.setattr(llm._engine.executor, "forward", refusing)
    bad = submit(llm, answer([77, 1], 3))
    good = submit(llm, answer([5, 6], 3))
    finish_all(llm)
    assert (bad.finish_reason, good.finish_reason) == ("error", "length")


@pytest.mark.parametrize("callback", ["on_token", "on_end"])
def test_a_callbacks_error_fails_only_its_sequence(open_llm, callback):
    def refuse(*given):
        raise syclama.Error("it does not fit")

    llm = open_llm()
    bad = answer([1], 2)
    good = answer([2], 5)
    setattr(bad, callback, refuse)
    submit(llm, bad, good)
    finish_all(llm)
    assert (bad.finish_reason, str(bad.error), good.finish_reason) == ("error", "it does not fit", "length")
    assert_no_leaks(llm)


def test_a_sequence_that_reuses_no_prefix_evaluates_its_whole_prompt(open_llm):
    llm = open_llm()
    prompt = random_tokens(100)
    llm.complete(prompt, max_tokens=1)
    sizes = watch_batches(llm._engine.executor)
    sequences = [answer(prompt, 20) for _ in range(N_SLOTS)]
    for sequence in sequences:
        sequence.reuses_prefix = False
    submit(llm, *sequences)
    steps_until(llm, lambda: sequences[-1].n_evaluated)
    submit(llm, answer([5], 1))  # The sequence whose slot it takes goes on later from where it was.
    finish_all(llm)
    assert [sequence.n_cached for sequence in sequences] == [0] * N_SLOTS
    assert llm._engine.loop.counters["preemptions"]
    assert sum(sizes) == N_SLOTS * (100 + 19) + 1
    assert sequences[-1].tokens[100:] == llm.complete(prompt, max_tokens=20).tokens


@dataclass
class Request:
    """One caller's sequences in a random mix, and the steps by which the policy says that they end."""

    sequences: list[Sequence] = field(default_factory=list)
    costs: list[int] = field(default_factory=list)
    first_due: float = float("inf")
    all_due: float = float("inf")

    @property
    def unfinished_costs(self):
        return [cost for sequence, cost in zip(self.sequences, self.costs, strict=True) if not sequence.finish_reason]


def random_request(rng, documents, longest):
    """Draw a request, and give each of its sequences a cost.

    A cost is the most steps that a sequence can take in a slot, even if it was preempted and lost its cache. Each of
    those steps decodes a token or prefills a share, except for three that stop short: one at the prompt's end, and
    two at checkpoints.
    """
    request = Request()
    is_embedding = rng.random() < 0.25
    for _ in range(rng.choice([1, 1, 1, 3, 6])):
        shared = rng.choice([[], [], *documents])
        own = rng.choice([1, 2, 10, 30, 30, longest - len(shared)])
        prompt = shared + random_tokens(own, rng.randrange(1 << 30))
        n_tokens = 0 if is_embedding else rng.choice([1, 1, 5, 40])
        request.sequences.append(PoolingSequence(Prompt(prompt), "mean") if is_embedding else answer(prompt, n_tokens))
        request.costs.append(ceil_div(len(prompt), LEAST_SHARE) + n_tokens + 3)
    return request


def slot_filling_request():
    """Return a request that takes every slot for 40 steps, so that the next request must preempt part of it."""
    sequences = [answer([token], 40) for token in range(N_SLOTS)]
    return Request(sequences, costs=[1 + 40 + 3] * N_SLOTS)


CACHES = {
    "plain": ("qwen3moe", {}),
    "quantized": ("qwen3moe", {"type_k": "q8_0", "type_v": "q8_0"}),
    "windows": ("gemma4", {}),
    "only windows": ("mistral-window", {}),
    "recurrent": ("qwen35", {}),
    "ram": ("qwen3moe", {"cache_ram": 64}),
    "recurrent and ram": ("qwen35", {"cache_ram": 64}),
}


def mixes():
    """The kinds of cache differ in how they give up pages. With room to spare, only checkpoints change the steps."""
    for cache in CACHES:
        yield pytest.param(cache, True, id=f"{cache}-crowded")
        marks = [] if cache in ("plain", "recurrent") else [pytest.mark.exhaustive]
        yield pytest.param(cache, False, id=f"{cache}-roomy", marks=marks)


@pytest.mark.filterwarnings("ignore:the context of")
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(("cache", "is_crowded"), list(mixes()))
def test_random_mixes_end_within_the_policys_bounds_and_leak_nothing(open_llm, family, cache, is_crowded):
    """Two bounds follow from the order in `syclama.generation.admission`.

    The first always holds. The sequence that has waited longest runs, and a request's first sequence waits only for
    those that were waiting or running when it came. Each earlier request has at most one of those for each slot, and
    one more.

    The second holds while there are a slot and pages for one sequence of each request. Each request then runs in every
    step, whatever the others ask for. The exception is a wait for a shared prefix, which each other request can cause
    once for each sequence.
    """
    name, given = CACHES[cache]
    reference = family(name)[1]
    rng = random.Random(f"{cache} {is_crowded}")
    documents = [random_tokens(70, 1), random_tokens(130, 2)]
    longest = 330
    pages_of_a_sequence = ceil_div(longest + 40, PAGE) + 1
    llm = open_llm(name, n_ctx=PAGE * (8 if is_crowded else N_SLOTS * pages_of_a_sequence), **given)
    loop = llm._engine.loop
    core = llm._engine.loop.core
    most_callers = 2 * N_SLOTS if is_crowded else N_SLOTS - 1  # An interrupted call is one more.
    requests = []
    live = []
    clock = 0
    step = core.step

    def checked_step():
        nonlocal clock
        step()
        clock += 1
        for request in live:
            assert request.sequences[0].finish_reason or clock < request.first_due
            assert not request.unfinished_costs or clock < request.all_due
        live[:] = [request for request in live if request.unfinished_costs]

    core.step = checked_step
    while len(requests) < 24 or live:
        event = rng.random()
        if event < 0.3 and len(requests) < 24 and len(live) < most_callers:
            request = random_request(rng, documents, longest) if requests else slot_filling_request()
            earlier = [sum(sorted(other.unfinished_costs)[-N_SLOTS - 1 :]) for other in live]
            request.first_due = clock + sum(earlier) + request.costs[0]
            if not is_crowded:
                shared = [
                    len(each)
                    for sequence in request.sequences
                    for each in documents
                    if sequence.tokens[: len(each)] == each
                ]
                prefix_waits = sum((N_SLOTS - 1) * ceil_div(length, LEAST_SHARE) for length in shared)
                request.all_due = clock + sum(request.costs) + prefix_waits
            requests.append(request)
            live.append(request)
            loop.submit(request.sequences)
            if len(requests) == 1:
                loop.step_unless(lambda: False)  # It takes the slots before another request can come.
        elif 0.3 <= event < 0.315 and live:
            loop.cancel(rng.choice(live).sequences)
        elif 0.315 <= event < 0.35:
            # Such a call takes steps for everybody, until Ctrl-C ends it.
            interrupted_at(rng.randrange(1200), lambda: llm.complete([5, 6], max_tokens=9, ignore_eos=True))
        else:
            loop.step_unless(lambda: False)
    assert not loop.busy
    assert_no_leaks(llm)

    sequences = [sequence for request in requests for sequence in request.sequences]
    assert {sequence.finish_reason for sequence in sequences} <= {"length", "stop", "cancelled"}
    assert core.counters["preemptions"]
    if cache == "quantized":
        return  # Its logits are near those of transformers only, which test_exact_ends.py measures.
    for sequence in sequences:
        if sequence.generates and sequence.n_generated:
            assert_right(reference, sequence)
        elif sequence.finish_reason == "stop":
            alone = submit(llm, PoolingSequence(Prompt(sequence.tokens), "mean"))
            finish_all(llm)
            assert worst_nmse(sequence.result, alone.result) <= 1e-5
    assert llm.complete([5, 6], max_tokens=4, ignore_eos=True).tokens == greedy(reference, [5, 6], 4)
