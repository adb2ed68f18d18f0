"""Building the gpu family for the CPU quickly. Optimizing a kernel takes up to 30 times as long as the rest."""

from sycl_backend import program

# Unoptimized, sub-groups are emulated, and these would then run for longer than they take to optimize.
_LONG_RUNNING = {"attention_tiled_gpu", "attention_plain"}
usual_options, _usual_build, _built = program.build_options, program.Programs._build, {}


def _quick_options(facts, kernel, *rest):
    quick = (facts.kind, facts.family) == ("cpu", "gpu") and kernel.name not in _LONG_RUNNING
    return usual_options(facts, kernel, *rest) + " -cl-opt-disable" * quick


def _build_once(self, text, entry, options):
    """Tests open the same device afresh, to have its trials made again."""
    if entry != "attention_tiled_gpu":
        return _usual_build(self, text, entry, options)
    if (key := (self._queue.sycl_context, self._chip, text, options)) not in _built:
        _built[key] = _usual_build(self, text, entry, options)
    return _built[key]


def build_quickly():
    program.build_options, program.Programs._build = _quick_options, _build_once
