"""Generates a program's full text and build options: the shared headers, the kernels, and an entry point.

A TASK kernel is a function that does one task of many. It is no OpenCL kernel, so its entry point is generated here.
On a GPU, each kernel gets a program of its own. On a CPU, one program holds many kernels, and runs a *tape*: a list of
launches, whose arguments are encoded as 64-bit words.
"""

from collections.abc import Sequence

from host_os import YIELD_FUNCTION
from sycl_backend.facts import DeviceFacts
from sycl_backend.hardware import Hardware
from sycl_backend.source import Kernel, Parameter, constants, read_cl, scoped

# On a GPU, TASK kernels run in work-groups of this size.
TASKS_IN_GROUP = 64
# This is the kernel in tape.cl, which runs a list of launches on a CPU.
TAPE_ENTRY = "run_tape"

_TASK_ENTRY = """
WORK_GROUP_SIZE({group_size}) kernel void {entry}(int n_tasks{parameters}) {{
    if (get_global_id(0) < n_tasks) {name}(get_global_id(0){arguments});
}}
"""
_TASK_LOOP = """
NOINLINE void run_tasks(int first, int end, global const ulong *restrict words) {{
    NO_UNROLL for (int task = first; task < end; task++) {name}(task{arguments});
}}
"""
_DISPATCH = """
static void dispatch(int number, int first, int end, global const ulong *words) {{
    switch (number) {{
{cases}
    }}
}}
"""


def _headers(hardware: Hardware) -> str:
    """Return the text that every program starts with."""
    has_intrinsics = hardware.isa != "plain"
    text = constants(
        LANES=hardware.lanes,
        X86=has_intrinsics,
        VNNI=has_intrinsics and not hardware.sums_pairs,
        AVX2=hardware.sums_pairs,
        AMX=hardware.isa == "amx",
        WINOGRAD=hardware.winograd,
        GPU_FAMILY=hardware.family == "gpu",
        ON_GPU=hardware.kind == "gpu",
    )
    text += read_cl(__file__, "prelude")
    text += read_cl(__file__, "vectors" if hardware.family == "cpu" else "subgroups")
    if hardware.amx:
        text += read_cl(__file__, "amx")
    return text


def build_options(facts: DeviceFacts, kernel: Kernel, can_divide_exactly: bool = True) -> str:
    options = ["-cl-std=CL1.2", "-w"]
    # Quantization must divide exactly. That costs a GPU dozens of instructions, and only TASK kernels need it.
    if can_divide_exactly and kernel.group_size is None:
        options.append("-cl-fp32-correctly-rounded-divide-sqrt")
    if kernel.large_registers and facts.hardware.kind == "gpu":
        options.append("-cl-intel-256-GRF-per-thread")
    return " ".join(options)


def _argument_from_word(parameter: Parameter, word: str) -> str:
    """Write the C expression that converts `word`, a 64-bit entry of the tape, to the parameter's type."""
    if parameter.is_pointer:
        return f"(global void *){word}"
    if parameter.declaration == "float":
        return f"as_float((uint){word})"
    return f"({parameter.declaration}){word}"


def tape_text(facts: DeviceFacts, kernels: Sequence[Kernel]) -> str:
    """Generate one CPU program, in which tape.cl can run any of the TASK `kernels` by its index."""
    parts = [_headers(facts.hardware)]
    cases = []
    for number, kernel in enumerate(kernels):
        arguments = "".join(
            ", " + _argument_from_word(parameter, f"words[{index}]")
            for index, parameter in enumerate(kernel.parameters)
        )
        # Kernels may define the same names, so each gets a prefix.
        prefix = f"{kernel.name}{number}_"
        parts.append(scoped(prefix, kernel.text + _TASK_LOOP.format(name=kernel.name, arguments=arguments)))
        cases.append(f"case {number}: {prefix}run_tasks(first, end, words); break;")
    parts.append(constants(YIELD_FUNCTION=f'"{YIELD_FUNCTION}"'))
    parts.append(read_cl(__file__, "tape"))
    parts.append(_DISPATCH.format(cases="\n".join(cases)))
    return "".join(parts)


def launch_text(facts: DeviceFacts, kernel: Kernel) -> tuple[str, str]:
    """Generate the GPU program for one kernel. Return its text, and the name of its entry point."""
    text = _headers(facts.hardware) + kernel.text
    if kernel.group_size is not None:
        return text, kernel.name
    entry = f"{kernel.name}_tasks"
    text += _TASK_ENTRY.format(
        group_size=TASKS_IN_GROUP,
        entry=entry,
        name=kernel.name,
        parameters="".join(f", {parameter.declaration} {parameter.name}" for parameter in kernel.parameters),
        arguments="".join(f", {parameter.name}" for parameter in kernel.parameters),
    )
    return text, entry
