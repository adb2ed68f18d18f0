"""Building kernels into programs, and remembering the recent ones."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from sycl_backend import opencl
from sycl_backend.errors import Error
from sycl_backend.facts import DeviceFacts
from sycl_backend.runtime import dpctl
from sycl_backend.source import Kernel, Parameter, constants, read_cl, scoped
from sycl_backend.spirv import compile_to_spirv

TASKS_IN_GROUP = 64
_REMEMBERED_PROGRAMS = 64


def _prelude(facts: DeviceFacts) -> str:
    text = constants(LANES=facts.lanes, AVX2=facts.isa == "avx2", AVX512_VNNI=facts.isa == "avx512-vnni")
    text += constants(GPU_FAMILY=facts.family == "gpu", ON_GPU=facts.kind == "gpu") + read_cl(__file__, "prelude")
    return text + read_cl(__file__, "vectors" if facts.family == "cpu" else "subgroups")


def build_options(facts: DeviceFacts, kernel: Kernel, can_divide_exactly: bool = True) -> str:
    """Quantizing must divide exactly. That takes a GPU dozens of instructions, and no work-group kernel needs it."""
    options = {
        "-cl-std=CL1.2 -w": True,
        "-cl-fp32-correctly-rounded-divide-sqrt": can_divide_exactly and kernel.group_size is None,
        "-cl-intel-256-GRF-per-thread": kernel.large_registers and facts.kind == "gpu",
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
        loop = f"ROLLED for (int task = first; task < end; task++) {kernel.name}(task{values});"
        runner = f"OUTLINE void run_tasks(int first, int end, global const ulong *restrict words) {{ {loop} }}\n"
        bodies.append(scoped(f"{kernel.name}{number}_", kernel.text + runner))
        cases.append(f"case {number}: {kernel.name}{number}_run_tasks(first, end, words); break;\n")
    dispatch = "static void dispatch(int number, int first, int end, global const ulong *words) {\nswitch (number) {\n"
    return "".join([_prelude(facts), *bodies, read_cl(__file__, "tape"), dispatch, *cases, "}}\n"])


def launch_text(facts: DeviceFacts, kernel: Kernel) -> tuple[str, str]:
    """The program that launches `kernel` alone, and the name of its entry point."""
    if kernel.group_size is not None:
        return _prelude(facts) + kernel.text, kernel.name
    declared = "".join(f", {p.declaration} {p.name}" for p in kernel.parameters)
    passed = "".join(f", {p.name}" for p in kernel.parameters)
    call = f"if (get_global_id(0) < n_tasks) {kernel.name}(get_global_id(0){passed});"
    entry = f"{kernel.name}_tasks"
    wrapper = f"IN_GROUPS({TASKS_IN_GROUP}) kernel void {entry}(int n_tasks{declared}) {{ {call} }}\n"
    return _prelude(facts) + kernel.text + wrapper, entry


@dataclass(frozen=True)
class Program:
    entry: Any  # a dpctl kernel
    numbers: dict[Kernel, int]


class Programs:
    def __init__(self, queue: dpctl.SyclQueue, facts: DeviceFacts, chip: str | None = None) -> None:
        """With a `chip`, kernels are compiled for it by ocloc, and not by the queue's driver."""
        self._queue, self._facts, self._chip = queue, facts, chip
        self._recent: OrderedDict[frozenset[Kernel], Program] = OrderedDict()

    def containing(self, kernels: Iterable[Kernel]) -> Program:
        """A program with all of `kernels`: any number of them in the cpu family, one in the gpu family."""
        ordered = list(dict.fromkeys(kernels))
        wanted = frozenset(ordered)
        key = next((key for key in reversed(self._recent) if wanted <= key), wanted)
        if key not in self._recent:
            options = build_options(self._facts, ordered[0], self._divides_exactly)
            if self._facts.family == "cpu":
                entry = self._build(tape_text(self._facts, ordered), "play", options)
            else:
                entry = self._build(*launch_text(self._facts, *ordered), options)
            self._recent[key] = Program(entry, {kernel: number for number, kernel in enumerate(ordered)})
            if len(self._recent) > _REMEMBERED_PROGRAMS:
                self._recent.popitem(last=False)
        self._recent.move_to_end(key)
        return self._recent[key]

    def prepare(self, kernels: Iterable[Kernel]) -> list[Program]:
        """Build what `kernels` need now, so that the recordings that use some of them share one program."""
        if self._facts.family == "cpu":
            return [self.containing(kernels)]
        return [self.containing([kernel]) for kernel in dict.fromkeys(kernels)]

    @cached_property
    def _divides_exactly(self) -> bool:
        return self._facts.kind == "cpu" or bool(self._chip) or opencl.divides_exactly(self._queue.sycl_device)

    def _build(self, text: str, entry: str, options: str) -> Any:
        try:
            if self._chip:
                code = compile_to_spirv(text, options, self._chip)
                return dpctl.program.create_program_from_spirv(self._queue, code, options).get_sycl_kernel(entry)
            return dpctl.program.create_program_from_source(self._queue, text, options).get_sycl_kernel(entry)
        except dpctl.program.SyclProgramCompilationError:
            log = "" if self._chip else opencl.build_log(self._queue, text, options)
            cause, *others = [line for line in log.splitlines() if "error" in line.lower()] or ["it gave no reason"]
            failure = Error(f"the driver of {self._facts.name} could not build the kernel {entry}: {cause}")
            failure.add_note("\n".join(others))
            raise failure from None
