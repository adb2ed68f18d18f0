"""These tests count what is evaluated again over an agent's long session, also on models that cannot rewind."""

import os

import pytest

import syclama
from tests.support.models import PROSE
from tests.support.templates import TEMPLATES

WORDS = PROSE.read_text(encoding="utf-8").split()
# As published templates do, this one drops the reasoning of all turns before the user's latest words.
FORGETFUL = "{% set ns = namespace(asked=0) %}{% for m in messages %}{% if m.role == 'user' %}"
FORGETFUL += "{% set ns.asked = loop.index %}{% endif %}{% endfor %}"
FORGETFUL += TEMPLATES["xml"].replace("if m.reasoning_content", "if m.reasoning_content and loop.index > ns.asked")


def words(first, count):
    return " ".join(WORDS[first % 500 :][:count])


def n_shared(first, second):
    """Count the leading tokens that two prompts have in common."""
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 - These are no paths.


@pytest.mark.parametrize(
    ("name", "cache", "n_ctx"), [("qwen35", "f32", 4096), ("gemma4", "f32", 4096), ("qwen2", "q8_0", 4000)]
)
def test_each_request_evaluates_what_is_new_and_little_more(family, tmp_path, name, cache, n_ctx):
    (tmp_path / "template").write_text(FORGETFUL)
    options = {"chat_template_file": tmp_path / "template", "type_k": cache, "type_v": cache, "temperature": 0}
    options |= {"max_tokens": 6, "ignore_eos": True, "n_ubatch": 128, "n_ctx": n_ctx, "n_parallel": 1}
    llm = syclama.LLM(family(name)[0], **options, cache_ram=256)
    seen = []
    add = llm._engine.add

    def record_and_add(sequences):
        seen.append(list(sequences[0].tokens))
        add(sequences)

    llm._engine.add = record_and_add

    def ask(messages):
        reply = llm.chat(messages)
        new = len(seen[-1]) - max((n_shared(seen[-1], earlier) for earlier in seen[:-1]), default=0)
        assert reply.usage.prompt_tokens - reply.usage.cached_tokens <= new + 64, len(seen)
        return reply

    system = {"role": "system", "content": words(0, 150)}
    agent, other = ([system, {"role": "user", "content": words(first, 60)}] for first in (200, 300))
    for step in range(40):
        reply = ask(agent)
        call = syclama.ToolCall("read", {"n": step})
        agent += [{"role": "assistant", "reasoning_content": words(step, 2), "tool_calls": [call]}]
        agent += [{"role": "user" if step == 25 else "tool", "content": words(7 * step, 4)}]
        if step % 3 == 1:
            other += [{"role": "assistant", "content": ask(other).text}, {"role": "user", "content": words(step, 30)}]
    assert llm._engine.cache.host_bytes_used
    if cache == "f32":
        assert syclama.LLM(llm.model, **options).chat(agent[:-2]).tokens == reply.tokens


def test_host_memory_keeps_to_its_limit_and_a_prompt_that_was_cancelled_is_not_lost(tiny):
    llm = syclama.LLM(tiny.model, n_ctx=1024, cache_ram=1, max_tokens=1)
    for first in range(0, 400, 40):
        llm.complete(words(first, 200))
        assert llm._engine.cache.host_bytes_used <= 1 << 20
    assert llm.complete(words(240, 200)).usage.cached_tokens > 200 > llm.complete(words(0, 200)).usage.cached_tokens
    next(llm.complete(words(5, 200), stream=True, max_tokens=50))
    assert llm.complete(words(5, 200)).usage.cached_tokens > 200
