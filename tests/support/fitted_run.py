"""The half of tests/dry/test_fitting.py that runs with a simulated card."""

from sycl_backend import open_device
from syclama.context import Context
from syclama.model import open_model
from syclama.options import LLMOptions
from syclama.placement import Placement
from syclama.runtime.settings import ContextSettings


def allocations(file, usable_bytes, keywords):
    """Fit a model, prefill a full batch, and decode. Return the card's allocated bytes before and after running."""
    # A simulated card makes its memory's size up, so the margin takes all that the real one does not have.
    options = LLMOptions(**keywords, fit_target=(open_device().free_bytes() - usable_bytes) >> 20)
    model = open_model(file, Placement.from_options(options), options)
    memory_plan = model.plan_memory(model.fit(ContextSettings.from_options(options)))
    context = Context(model.new_executor(memory_plan), frozenset)
    after_loading = model.device.allocated_bytes
    context.eval([1] * memory_plan.settings.n_ubatch)
    context.eval([1])
    return after_loading, model.device.allocated_bytes
