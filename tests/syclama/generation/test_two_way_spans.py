"""Spans that attend both ways: their logits against `transformers`, and where batches and reused prefixes end."""

import functools
from importlib import import_module

import numpy as np
import pytest

import syclama
from syclama.generation import EmbeddingSpan, Prompt, Sequence
from syclama.generation.core import EngineCore
from syclama.logits import whole_row
from syclama.runtime.batch import Input
from syclama.runtime.executor import ModelExecutor
from syclama.runtime.fit import plan_memory
from syclama.runtime.kv_cache import CheckpointPriority
from syclama.runtime.settings import ContextSettings
from syclama.sampling import Sampler
from tests.support.families import WINDOW
from tests.support.models import random_tokens, worst_nmse
from tests.support.vision import random_image

SPAN = 2 * WINDOW + 5  # A span's last tokens do not see its first ones in a layer with a window.
F32 = {"type_k": "f32", "type_v": "f32"}


@pytest.fixture(scope="module")
def new_core(family):
    load = functools.cache(lambda name: syclama.load(family(name)[0]))

    def make(name="gemma3", n_ubatch=64, n_ctx=1024, span=SPAN, cache=F32):
        model = load(name)
        settings = ContextSettings.parse(4, n_ctx=n_ctx, n_ubatch=n_ubatch, **cache).with_room_for_span(span)
        return EngineCore(ModelExecutor(model.device, plan_memory(model.device, model.network, settings)))

    return make


def prompt_of(*parts, seed=0):
    """Make a prompt of stretches of text and spans in turn, with these lengths."""
    tokens = []
    spans = []
    for index, length in enumerate(parts):
        if index % 2:
            embeddings = np.random.default_rng([seed, index]).standard_normal((length, 256), np.float32)
            spans.append(EmbeddingSpan(len(tokens), embeddings, is_two_way=True))
            tokens += [0] * length
        else:
            tokens += random_tokens(length, 10 * seed + index)
    return Prompt(tokens, spans)


def watched(prompt, count=3):
    sequence = Sequence(prompt, Sampler(temperature=0), count)
    sequence.rows = []
    sequence.on_token = lambda token, logits: sequence.rows.append(whole_row(logits).copy())
    return sequence


def run_all(core, *sequences):
    for sequence in sequences:
        core.add(sequence)
    while core.busy:
        core.step()
    return sequences


def assert_right(family, name, *sequences):
    """Compare with `transformers`' language model, under the masks that its model for images makes."""
    import torch

    reference = family(name)[1]
    create_masks = import_module(f"transformers.models.{name}.modeling_{name}").create_masks_for_vision_model
    for sequence in sequences:
        assert sequence.finish_reason == "length"
        ids = torch.tensor([sequence.tokens])
        blocks = torch.full_like(ids, -1)
        with torch.no_grad():
            embeddings = reference.get_input_embeddings()(ids)
            for number, span in enumerate(sequence.prompt.spans):
                blocks[0, span.start : span.end] = number
                embeddings[0, span.start : span.end] = torch.from_numpy(span.embeddings)
            masks = create_masks(reference.config, embeddings, None, None, None, blocks)
            with reference.get_input_embeddings().register_forward_hook(lambda *_, rows=embeddings: rows):
                expected = reference(ids, masks).logits[0, sequence.n_prompt - 1 : -1].numpy()
        assert worst_nmse(np.stack(sequence.rows), expected) <= 1e-5


@pytest.mark.parametrize(("name", "n_ubatch"), [("gemma3", 8), ("gemma3", 256), ("gemma4", 8)])
def test_prompts_side_by_side_have_the_logits_of_transformers(new_core, family, name, n_ubatch):
    prompts = [
        prompt_of(30, SPAN, 2, 9, 4),
        prompt_of(0, SPAN, 0, SPAN, 1, seed=1),
        prompt_of(70, SPAN, seed=2),
        prompt_of(150, seed=3),
    ]
    assert_right(family, name, *run_all(new_core(name, n_ubatch), *map(watched, prompts)))


def test_a_prompt_that_ends_with_a_span_evaluates_all_of_it_again(new_core, family):
    core = new_core()
    run_all(core, watched(prompt_of(40, 9)))
    (again,) = run_all(core, watched(prompt_of(40, 9)))
    assert again.n_cached == 40
    assert_right(family, "gemma3", again)


def test_checkpoints_move_past_a_span(new_core, family):
    core = new_core()
    first = watched(prompt_of(90, SPAN, 200, SPAN, 2), 100)
    first.checkpoints = {100: CheckpointPriority.BRANCH}
    run_all(core, first)
    spans = first.prompt.spans
    for n_spans in (2, 1):
        end = spans[n_spans - 1].end
        (later,) = run_all(core, watched(Prompt([*first.tokens[:end], 7, 8, 9], spans[:n_spans])))
        assert later.n_cached == end
        assert_right(family, "gemma3", later)


def test_a_sequence_that_was_truncated_into_a_span_goes_back_before_it(new_core, family):
    core = new_core()
    sequence = watched(prompt_of(20, 30, 100))
    core.add(sequence)
    core.step()
    core.cache.truncate(35, sequence.seq_id)
    assert core.cache.length(sequence.seq_id) == 35
    run_all(core)
    assert_right(family, "gemma3", sequence)


def test_preempted_sequences_resume_outside_their_spans(new_core, family):
    core = new_core(n_ctx=400)
    sequences = run_all(core, *(watched(prompt_of(3, SPAN, 1, seed=seed), 150) for seed in range(3)))
    assert core.counters["preemptions"]
    assert_right(family, "gemma3", *sequences)


def test_spans_and_text_share_the_batches_evenly_while_a_stream_goes_on(new_core):
    core = new_core(n_ctx=2048)
    stream = watched(prompt_of(2), 400)
    core.add(stream)
    core.step()
    images = watched(prompt_of(*[0, SPAN] * 8, seed=1), 1)
    text = watched(prompt_of(8 * SPAN, seed=2), 1)
    core.add(images)
    core.add(text)
    while not images.finish_reason and not text.finish_reason:
        n_before = stream.n_generated
        core.step()
        assert stream.n_generated == n_before + 1
        assert abs(images.n_evaluated - text.n_evaluated) <= 2 * SPAN
    assert min(images.n_evaluated, text.n_evaluated) >= 6 * SPAN


def test_a_span_that_fills_a_batch_waits_for_the_streams_to_end(new_core, family):
    core = new_core(span=1)
    assert_right(family, "gemma3", *run_all(core, watched(prompt_of(2), 20), watched(prompt_of(1, 64, 1, seed=1))))


def test_a_span_that_is_longer_than_a_batch_fails_alone(new_core):
    bad, good = run_all(new_core(), watched(prompt_of(1, 65, 1)), watched(prompt_of(5)))
    assert "a span of 65 tokens attends both ways, and a batch has only 64" in str(bad.error)
    assert good.finish_reason == "length"


def test_the_executor_refuses_a_batch_that_it_would_get_wrong(new_core):
    executor = new_core().executor
    prompt = prompt_of(1, 10, 1, 10)
    for start, end, message in ((5, 12, "begins inside a span"), (0, 22, "two spans")):
        rows = Input(prompt.tokens[start:end], range(start, end), 0, spans=prompt.spans_between(start, end))
        with pytest.raises(syclama.Error, match=message):
            executor.forward([rows])


def test_a_small_batch_is_raised_for_an_encoders_images_and_gives_the_same_answer(vision_model, caplog):
    files = vision_model("gemma3")
    images = [{"type": "image", "image": random_image(70, 50, seed)} for seed in range(2)]
    messages = [{"role": "user", "content": [*images, {"type": "text", "text": "Compare them."}]}]
    replies = []
    for n_ubatch in (2, 256):
        llm = syclama.LLM(files.model, mmproj=files.projector, n_ctx=512, n_ubatch=n_ubatch, **F32)
        replies.append(llm.chat(messages, max_tokens=8, temperature=0).text)
    assert replies[0] and replies[0] == replies[1]
    assert caplog.text.count("needs an image in one batch") == 1
