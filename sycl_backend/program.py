"""The text and options of the programs that kernels are built into."""

from collections.abc import Sequence

from host_os import GIVE_WAY
from sycl_backend.facts import DeviceFacts
from sycl_backend.source import Kernel, Parameter, constants, read_cl, scoped

TASKS_IN_GROUP = 64


def _prelude(facts: DeviceFacts) -> str:
    text = constants(
        LANES=facts.hardware.lanes,
        X86=facts.hardware.isa != "plain",
        VNNI=facts.hardware.isa != "plain" and not facts.hardware.sums_pairs,
    )
    text += constants(AVX2=facts.hardware.sums_pairs, AMX=facts.hardware.isa == "amx", WINOGRAD=facts.hardware.winograd)
    text += constants(GPU_FAMILY=facts.hardware.family == "gpu", ON_GPU=facts.hardware.kind == "gpu") + read_cl(
        __file__, "prelude"
    )
    text += read_cl(__file__, "vectors" if facts.hardware.family == "cpu" else "subgroups")
    return text + (read_cl(__file__, "amx") if facts.hardware.amx else "")


def build_options(facts: DeviceFacts, kernel: Kernel, can_divide_exactly: bool = True) -> str:
    """Quantizing must divide exactly. That takes a GPU dozens of instructions, and no work-group kernel needs it."""
    options = {
        "-cl-std=CL1.2 -w": True,
        "-cl-fp32-correctly-rounded-divide-sqrt": can_divide_exactly and kernel.group_size is None,
        "-cl-intel-256-GRF-per-thread": kernel.large_registers and facts.hardware.kind == "gpu",
    }
    return " ".join(option for option, wanted in options.items() if wanted)


def _from_word(parameter: Parameter, word: str) -> str:
    if parameter.is_pointer:
        return f"(global void *){word}"
    return f"as_float((uint){word})" if parameter.declaration == "float" else f"({parameter.declaration}){word}"


def tape_text(facts: DeviceFacts, kernels: Sequence[Kernel]) -> str:
    """One program in which the tape can call any of `kernels` by its number."""
    bodies, cases = [], []
    for number, kernel in enumerate(kernels):
        values = "".join(f", {_from_word(p, f'words[{index}]')}" for index, p in enumerate(kernel.parameters))
        loop = f"NO_UNROLL for (int task = first; task < end; task++) {kernel.name}(task{values});"
        runner = f"NOINLINE void run_tasks(int first, int end, global const ulong *restrict words) {{ {loop} }}\n"
        bodies.append(scoped(f"{kernel.name}{number}_", kernel.text + runner))
        cases.append(f"case {number}: {kernel.name}{number}_run_tasks(first, end, words); break;\n")
    dispatch = "static void dispatch(int number, int first, int end, global const ulong *words) {\nswitch (number) {\n"
    tape = constants(YIELD_FUNCTION=f'"{GIVE_WAY}"') + read_cl(__file__, "tape")
    return "".join([_prelude(facts), *bodies, tape, dispatch, *cases, "}}\n"])


def launch_text(facts: DeviceFacts, kernel: Kernel) -> tuple[str, str]:
    """The program that launches `kernel` alone, and the name of its entry point."""
    if kernel.group_size is not None:
        return _prelude(facts) + kernel.text, kernel.name
    declared = "".join(f", {p.declaration} {p.name}" for p in kernel.parameters)
    passed = "".join(f", {p.name}" for p in kernel.parameters)
    call = f"if (get_global_id(0) < n_tasks) {kernel.name}(get_global_id(0){passed});"
    entry = f"{kernel.name}_tasks"
    wrapper = f"WORK_GROUP_SIZE({TASKS_IN_GROUP}) kernel void {entry}(int n_tasks{declared}) {{ {call} }}\n"
    return _prelude(facts) + kernel.text + wrapper, entry
