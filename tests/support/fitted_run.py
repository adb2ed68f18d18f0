"""The half of tests/dry/test_fitting.py that runs with a simulated card."""

from syclama.context import Context
from syclama.model import open_model
from syclama.options import LLMOptions
from syclama.placement import Placement
from syclama.runtime.settings import ContextSettings


def allocations(file, keywords):
    """Fit a model, prefill a full batch, and decode. Return the card's allocated bytes before and after running."""
    options = LLMOptions(**keywords)
    model = open_model(file, Placement.from_options(options), options)
    memory_plan = model.plan_memory(model.fit(ContextSettings.from_options(options)))
    context = Context(model.new_executor(memory_plan), frozenset)
    after_loading = model.device.allocated_bytes
    context.eval([1] * memory_plan.settings.n_ubatch)
    context.eval([1])
    return after_loading, model.device.allocated_bytes
