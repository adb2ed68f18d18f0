"""Puts a CPU's programs together from kernels that are each compiled only once.

A user's CPU program holds all kernels of a model. Tests make a thousand such programs, in which most kernels recur.
Here each kernel is a program of its own. Where a tape has a kernel's number, it gets the address of that kernel's code,
so one small program runs nearly every tape. The kernels' text and their optimization are what users get.

Programs are still built whole by every command that a test starts, under the fixture `optimized`, on Windows, and with
--exhaustive.
"""

import sys
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np

from sycl_backend import program
from sycl_backend.commands import Invocation, Scalar
from sycl_backend.compiler import Compiler, Program, Source, target_of
from sycl_backend.disk_cache import digest

_MAX_LOADED_KERNELS = 256
# In a whole program, these start what follows the kernels, and the switch over their numbers at the very end.
_TAPE_START = "#define YIELD_FUNCTION"
_SWITCH_START = "switch (number) {"
# OpenCL C has no pointers to functions. So a constant with a function's symbol gives its address, and C's `bsearch`
# calls it, as the comparison in a search through one element.
_ENTRY_POINTS = """
int run_ticket(const int *tasks, global const ulong *words) {{
    {name}0_run_tasks(tasks[0], tasks[1], words);
    return 0;
}}
extern constant char code_of_run_ticket __asm("run_ticket");
kernel void locate(ulong result) {{
    *(global ulong *)result = (ulong)&code_of_run_ticket;
}}
"""
_BSEARCH = """
ulong bsearch(const int *key, global const ulong *base, ulong count, ulong size, ulong compare) __asm("bsearch");
"""
# The word before the arguments is a small number if the kernel is in the tape's own program, and otherwise an address.
_CALL_BY_ADDRESS = """
    if (words[-1] >= 4096) {
        const int tasks[2] = {first, end};
        bsearch(tasks, words, 1, 1, words[-1]);
        return;
    }
"""


class _LoadedKernel(NamedTuple):
    built: Any
    address: int


class _Numbers(dict):
    """Maps each kernel of a program to its number or its address, and keeps the code at those addresses loaded."""

    def __init__(self, numbered, loaded):
        super().__init__({kernel: number for number, kernel in enumerate(numbered)})
        self.update({kernel: each.address for kernel, each in loaded.items()})
        self._loaded = loaded


# Code belongs to the process, so all devices share it. The most recently used kernels come last.
_loaded_kernels = OrderedDict()


def _needs_its_launch(kernel):
    """A work-item's number comes in a hidden argument, which only the functions of the launched program get."""
    return "WORKER" in kernel.text or "get_global_" in kernel.text


class LinkingCompiler(Compiler):
    """Compiles the cpu family one kernel at a time, and the gpu family as usual."""

    def build(self, commands, facts, kernels):
        if facts.hardware.family != "cpu" or sys.platform == "win32":
            return super().build(commands, facts, kernels)
        numbered = [kernel for kernel in kernels if _needs_its_launch(kernel)]
        loaded = {kernel: self._load(commands, facts, kernel) for kernel in kernels if kernel not in numbered}
        options = program.build_options(facts, kernels[0], commands.divides_exactly)
        text = self.source(facts, numbered, commands.divides_exactly).text if numbered else program.tape_text(facts, [])
        before, switch, after = text.rpartition(_SWITCH_START)
        tape = Source(_BSEARCH + before + _CALL_BY_ADDRESS + switch + after, program.TAPE_ENTRY, options)
        return Program(self.build_source(commands, facts, tape), tape.entry, _Numbers(numbered, loaded))

    def _load(self, commands, facts, kernel):
        whole = self.source(facts, [kernel], commands.divides_exactly)
        text = whole.text.rpartition(_TAPE_START)[0] + _ENTRY_POINTS.format(name=kernel.name)
        key = digest(text, whole.options, target_of(facts))
        loaded = _loaded_kernels.pop(key, None)
        if not loaded:
            built = self.build_source(commands, facts, whole._replace(text=text))
            address = np.zeros(1, np.uint64)
            call = commands.bind(Invocation(built, "locate", [Scalar("ulong", address.ctypes.data)], 1, 1))
            try:
                commands.submit([call])
            finally:
                commands.finish()  # Even after a simulated Ctrl-C, `address` must outlive the launch.
            loaded = _LoadedKernel(built, int(address[0]))
        _loaded_kernels[key] = loaded
        if len(_loaded_kernels) > _MAX_LOADED_KERNELS:
            _loaded_kernels.popitem(last=False)
        return loaded
