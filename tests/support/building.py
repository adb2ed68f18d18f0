"""Kernel compilers for tests: one that compiles faster, and one that injects faults."""

import copy
import re

from tests.support.linking import LinkingCompiler


def _runs_long(facts, kernel):
    """Without optimization, sub-groups are emulated slowly. Some kernels would lose more time than they save."""
    return kernel.name == "attention_plain" or (kernel.name == "attention_tiled_gpu" and not facts.hardware.xmx)


class QuickCompiler(LinkingCompiler):
    """Skips optimization for GPU kernels that run on the CPU. Optimizing takes up to 30 times as long as the rest."""

    def source(self, facts, kernels, divides_exactly):
        source = super().source(facts, kernels, divides_exactly)
        gpu_kernel_on_cpu = facts.hardware.kind == "cpu" and facts.hardware.family == "gpu"
        if gpu_kernel_on_cpu and not _runs_long(facts, kernels[0]):
            # With no optimizer to fold the copies, inlining only gives the compiler more code to translate.
            text = source.text.replace("__attribute__((always_inline))", "")
            return source._replace(text=text, options=source.options + " -cl-opt-disable")
        return source


class FaultInjectingCompiler(QuickCompiler):
    """Breaks chosen kernels, to show that a test notices.

    `faults` maps a regular expression to a statement. If a kernel's source matches the expression, the statement is
    inserted at the start of its body.
    """

    def __init__(self, folder, faults):
        super().__init__(folder)
        self.faults = faults

    def source(self, facts, kernels, divides_exactly):
        return super().source(facts, [self._with_faults(kernel) for kernel in kernels], divides_exactly)

    def _with_faults(self, kernel):
        faulty = copy.copy(kernel)
        for pattern, statement in self.faults.items():
            if re.search(pattern, kernel.text, re.DOTALL):
                faulty.text = re.sub(rf"(void {kernel.name}\([^)]*\) \{{)", rf"\1 {statement}", faulty.text)
        return faulty
