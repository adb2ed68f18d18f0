"""Compilers for tests."""

import copy
import re

from sycl_backend.compiler import Compiler

# Unoptimized, sub-groups are emulated, and these would then run for longer than they take to optimize.
_LONG_RUNNING = {"attention_tiled_gpu", "attention_plain"}


class QuickCompiler(Compiler):
    """Builds the gpu family for the CPU quickly. Optimizing a kernel takes up to 30 times as long as the rest."""

    def source(self, facts, kernels, divides_exactly):
        source = super().source(facts, kernels, divides_exactly)
        quick = (facts.hardware.kind, facts.hardware.family) == ("cpu", "gpu") and kernels[0].name not in _LONG_RUNNING
        return source._replace(options=source.options + " -cl-opt-disable" * quick)


class FaultInjectingCompiler(QuickCompiler):
    """`faults` maps a regular expression for a kernel's text to a statement that such a kernel starts with."""

    def __init__(self, folder, faults):
        super().__init__(folder)
        self.faults = faults

    def source(self, facts, kernels, divides_exactly):
        return super().source(facts, [self._planted(kernel) for kernel in kernels], divides_exactly)

    def _planted(self, kernel):
        planted = copy.copy(kernel)
        for pattern, statement in self.faults.items():
            if re.search(pattern, kernel.text, re.DOTALL):
                planted.text = re.sub(rf"(void {kernel.name}\([^)]*\) \{{)", rf"\1 {statement}", planted.text)
        return planted
