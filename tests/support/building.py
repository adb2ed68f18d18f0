"""Compilers for tests."""

from sycl_backend.compiler import Compiler

# Unoptimized, sub-groups are emulated, and these would then run for longer than they take to optimize.
_LONG_RUNNING = {"attention_tiled_gpu", "attention_plain"}


class QuickCompiler(Compiler):
    """Builds the gpu family for the CPU quickly. Optimizing a kernel takes up to 30 times as long as the rest."""

    def source(self, facts, kernels, divides_exactly):
        source = super().source(facts, kernels, divides_exactly)
        quick = (facts.kind, facts.family) == ("cpu", "gpu") and kernels[0].name not in _LONG_RUNNING
        return source._replace(options=source.options + " -cl-opt-disable" * quick)


class PlantingCompiler(QuickCompiler):
    """Replaces each key of `faults` by its value."""

    def __init__(self, folder, faults):
        super().__init__(folder)
        self.faults = faults

    def source(self, facts, kernels, divides_exactly):
        source = super().source(facts, kernels, divides_exactly)
        for sound, faulty in self.faults.items():
            source = source._replace(text=source.text.replace(sound, faulty))
        return source
