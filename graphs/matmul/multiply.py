"""The matmul operation: activations times a weight matrix, or times the MoE experts that each token chose.

Three providers can do the work: our own kernels, oneDNN, and where the caller allows it, our kernels in pure int8. Each
offers candidates for prefill, and the tuner checks and times those on the user's device. Smaller batches always take
our own kernels.

A matrix may lie in several allocations, called slabs. The part of a matmul that reads one slab is a subproblem, and
each subproblem gets its own choice of provider.
"""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, Protocol

from dequant import F32, Format
from graphs.int8 import Int8Prefill
from graphs.matmul import int8 as int8_kernels
from graphs.matmul import int16 as int16_kernels
from graphs.matmul import onednn, own_kernels, split_k
from graphs.matmul.int8.gpu import TIMED_BATCHES, UNTUNED_MIN_TOKENS
from graphs.matmul.int8.outcome import Int8Outcome
from graphs.matmul.kernels import variant_name
from graphs.matmul.matrix import Matrix
from graphs.matmul.problem import MatmulProblem, Subproblem
from graphs.moe import Routes
from graphs.rows import Rows
from graphs.rowwise import LazyRows, RowFunction
from sycl_backend import CommandGraph, DeviceFacts, Error, Scratch, TuningKey
from sycl_backend.command_graph import Probe
from sycl_backend.facts import Overrides
from sycl_backend.hardware import Hardware


class MatmulProvider(Protocol):
    """A module that can record matmuls."""

    def candidates(self, facts: DeviceFacts, format: Format, routed: bool) -> list[str]:
        """Name its ways to do prefill, the likeliest to be fastest first. `routed` means the weights are experts."""

    def record(self, graph: CommandGraph, problem: MatmulProblem, choices: Mapping[Subproblem, str | None]) -> None:
        """Record each subproblem with its candidate. That is None if it is no prefill, or no candidate is allowed."""


# The last two keys are also the values of SYCLAMA_MATMUL, to which int8 is one of our own kernels.
PROVIDERS: dict[str, MatmulProvider] = {"int8": int8_kernels, "own": own_kernels, "onednn": onednn}


class MatmulCase(NamedTuple):
    """Everything about one launch that the choice of a kernel, or its code, may depend on. The tuner tries each."""

    format: Format
    n_rows: int  # In an MoE layer, these are the rows of one expert.
    columns: int
    n_experts: int  # A dense layer has 0.
    n_used: int  # Each token goes to this many experts.
    is_prefill: bool
    function: RowFunction  # The matmul applies this norm or activation to its input.
    accumulate: bool
    affine: bool  # Each row's results get a factor and a bias.
    is_small_batch: bool = False  # The batch suits the split-K kernel. Such a case is no prefill.
    int8: Int8Prefill = Int8Prefill.OFF  # It is OFF too where the device, the weights or the batch rule int8 out.
    # On a GPU, IF_FASTER is timed at several batch sizes. Such a case is for batches from this size up to the next.
    from_tokens: int = 0

    @property
    def tuning_key(self) -> TuningKey:
        return _tuning_key(self)


@lru_cache(maxsize=1024)
def _tuning_key(case: MatmulCase) -> TuningKey:
    operation = "prefill matmul" if case.is_prefill else "decode matmul"
    if case.is_small_batch:
        operation = "small-batch matmul"
    return TuningKey.of(
        operation,
        format=case.format.name,
        experts=case.n_experts,
        rows=case.n_rows,
        columns=case.columns,
        int8=None if case.int8 == Int8Prefill.OFF else case.int8.value,
        tokens=case.from_tokens,
    )


def matmul(
    graph: CommandGraph,
    x: Rows | LazyRows,
    matrix: Matrix,
    out: Rows | None = None,
    accumulate: bool = False,
    routes: Routes | None = None,
    int8: Int8Prefill = Int8Prefill.OFF,
    int16: bool = False,
) -> list[Rows]:
    """Record [tokens, columns] `x` times each [rows, columns] tensor of `matrix`. Return each one's [tokens, rows].

    The results lie side by side in `out`, or in new scratch memory. With `accumulate`, they are added to `out`.

    With `routes`, each tensor is a stack of experts. A choice is one token's use of one expert. `x` has a row for each
    token or for each choice, and the results have one for each choice.

    `int8` says whether a dense prefill may round each token and each weight row to 8 bits, with one scale for each.
    `int16` lets a CPU's dense prefill multiply 16-bit weights in integers, which round about as finely as FP16.
    """
    lazy = x if isinstance(x, LazyRows) else LazyRows(x)
    assert lazy.x.width == matrix.columns
    n_experts = routes.n_matrices if routes else 1
    out = out or result_rows(lazy.x.count, matrix, routes)
    problem = MatmulProblem(lazy, matrix, out, accumulate, routes, int8)
    if int16 and int16_kernels.suits(graph.facts, problem):
        int16_kernels.record(graph, problem)
    elif out.count:
        _record(graph, problem)
    return [
        out.columns(first_row // n_experts, n_rows // n_experts)
        for first_row, (_, n_rows) in zip(matrix.first_rows, matrix.tensors, strict=True)
    ]


def result_rows(n_tokens: int, matrix: Matrix, routes: Routes | None) -> Rows:
    """Return scratch rows for the results of a matmul."""
    if not routes:
        return Rows.scratch(n_tokens, matrix.padded_rows)
    # These have their own kind. If they took turns with the tokens' rows, all of those would need as much memory.
    width = matrix.padded_rows // routes.n_matrices
    return Rows(Scratch(("choices", width), 4 * routes.n_choices * width).at(0), routes.n_choices, width, width)


def prefill_variants(
    facts: DeviceFacts, format: Format, routed: bool, int8: Int8Prefill = Int8Prefill.OFF
) -> Mapping[str, tuple[str, str]]:
    """Map the name by which the tuner knows each way to do prefill to its provider and candidate."""
    return _prefill_variants(facts.hardware, facts.overrides, format, routed, int8)


@lru_cache(maxsize=1024)
def _prefill_variants(
    hardware: Hardware, overrides: Overrides, format: Format, routed: bool, int8: Int8Prefill
) -> Mapping[str, tuple[str, str]]:
    facts = DeviceFacts(hardware, overrides=overrides)  # What is offered does not depend on tuning.
    names = ["own", "onednn"]
    # SYCLAMA_MATMUL may name one provider. oneDNN has no candidate for experts or f32 weights, so those ignore it.
    if facts.overrides.matmul and not routed and format != F32:
        names = [facts.overrides.matmul]
    if int8 == Int8Prefill.ALWAYS:
        names = ["int8"]
    elif int8 == Int8Prefill.IF_FASTER and "own" in names:
        names.insert(0, "int8")
    return {
        variant_name(candidate, format, routed): (name, candidate)
        for name in names
        for candidate in PROVIDERS[name].candidates(facts, format, routed)
    }


def variants_by_scratch(facts: DeviceFacts, case: MatmulCase) -> list[str]:
    """Name the variants of a prefill `case` that differ in the scratch memory that they need, with int8 last.

    For dense weights, all of our own kernels take the same buffer, and so do all of the int8 kernels.
    """
    variants = prefill_variants(facts, case.format, routed=case.n_experts > 0, int8=case.int8)
    firsts: dict[tuple[str, str], str] = {}
    for variant, (provider, candidate) in sorted(variants.items(), key=lambda item: item[1][0] == "int8"):
        has_own_scratch = provider == "onednn" or case.n_experts
        firsts.setdefault((provider, candidate if has_own_scratch else ""), variant)
    return list(firsts.values())


def timed_variants(facts: DeviceFacts, case: MatmulCase) -> list[str]:
    """Name the variants among which the tuner chooses for a prefill `case`. The first runs until they are timed."""
    variants = prefill_variants(facts, case.format, routed=case.n_experts > 0, int8=case.int8)
    if not case.from_tokens:
        return list(variants)
    # At each batch size, int8 meets only the winner among the other kernels.
    in_int8 = [variant for variant, (provider, _) in variants.items() if provider == "int8"]
    usual_case = case._replace(int8=Int8Prefill.OFF, from_tokens=0)
    usual = facts.pick(usual_case.tuning_key, timed_variants(facts, usual_case))
    rivals = [usual] if usual else []
    return in_int8 + rivals if case.from_tokens >= UNTUNED_MIN_TOKENS else rivals + in_int8


def small_batch_variants(format: Format) -> dict[str, str]:
    """Map the name by which the tuner knows each way to multiply a small batch to its candidate."""
    return {variant_name(candidate, format, routed=False): candidate for candidate in (split_k.CANDIDATE, "dot")}


def _record(graph: CommandGraph, problem: MatmulProblem) -> None:
    """Choose a provider for each subproblem, and let each provider record its own."""
    choices_by_provider: defaultdict[str, dict[Subproblem, str | None]] = defaultdict(dict)
    for subproblem in problem.subproblems():
        case = _case_of(problem, subproblem)
        graph.tunable_ops[case] = None  # Even where int8 runs, a smaller batch may follow that does without it.
        takes_split_k = _takes_split_k(graph, case, problem.n_input_rows)
        obstacle = _int8_obstacle(graph.facts, problem, case)
        if not obstacle and not (takes_split_k and problem.int8 == Int8Prefill.IF_FASTER):
            int8_cases = _int8_cases(graph.facts, problem, case)
            graph.tunable_ops |= dict.fromkeys(int8_cases)
            case = int8_cases[0]
        if takes_split_k and case.int8 == Int8Prefill.OFF:
            choices_by_provider["own"][subproblem] = split_k.CANDIDATE
            graph.notes.append(obstacle or Int8Outcome.SMALL_BATCH)
        else:
            provider, candidate = _choose(graph.facts, case)
            if provider == "onednn" and problem.matrix.is_mapped:
                if graph.facts.overrides.matmul:
                    raise Error("oneDNN cannot multiply mapped weights; unset SYCLAMA_MATMUL, or use --load-mode none")
                provider, candidate = "own", None
            choices_by_provider[provider][subproblem] = candidate
            graph.notes.append(Int8Outcome.RAN if provider == "int8" else obstacle or Int8Outcome.SLOWER)
    for provider, choices in choices_by_provider.items():
        first_step = len(graph.steps)
        PROVIDERS[provider].record(graph, problem, choices)
        if provider == "onednn" and not graph.facts.overrides.matmul:
            _add_onednn_probes(graph, first_step, choices)


def _case_of(problem: MatmulProblem, subproblem: Subproblem) -> MatmulCase:
    return MatmulCase(
        format=subproblem.slab.format,
        n_rows=subproblem.n_rows,
        columns=problem.matrix.columns,
        n_experts=problem.routes.n_experts if problem.routes else 0,
        n_used=problem.routes.n_used if problem.routes else 0,
        is_prefill=problem.is_prefill,
        function=problem.input.function,
        accumulate=problem.accumulate,
        affine=problem.matrix.affine is not None,
    )


def _int8_obstacle(facts: DeviceFacts, problem: MatmulProblem, case: MatmulCase) -> Int8Outcome | None:
    """Return why int8 is no candidate for `case`, if it is none. Raise if it was demanded and the device lacks it."""
    if case.n_experts:
        return Int8Outcome.EXPERTS
    if case.format == F32:
        return Int8Outcome.F32_WEIGHTS
    if problem.int8 == Int8Prefill.OFF:
        return Int8Outcome.NOT_ALLOWED
    if not case.is_prefill:
        return Int8Outcome.SMALL_BATCH
    variants = prefill_variants(facts, case.format, routed=False, int8=Int8Prefill.ALWAYS)
    if facts.tuning.rejected.issuperset(variants):
        obstacle = Int8Outcome.FAILED_CHECK if variants else Int8Outcome.NO_KERNEL
        if problem.int8 == Int8Prefill.ALWAYS:
            raise Error(f"the {case.tuning_key} {obstacle}, {facts.hardware.name}; use --int8-prefill auto or off")
        return obstacle
    if problem.int8 == Int8Prefill.ALWAYS:
        return None
    min_tokens = int8_kernels.min_tokens(facts, case.format, case.n_rows, case.columns)
    if min_tokens is None:
        return Int8Outcome.SLOWER
    return Int8Outcome.SMALL_BATCH if problem.n_input_rows < min_tokens else None


def _int8_cases(facts: DeviceFacts, problem: MatmulProblem, case: MatmulCase) -> list[MatmulCase]:
    """Return the case that offers int8 to this batch, and then those of the smaller batches that may follow it."""
    case = case._replace(int8=problem.int8)
    if problem.int8 == Int8Prefill.ALWAYS or facts.hardware.family == "cpu":
        return [case]
    return [case._replace(from_tokens=size) for size in reversed(TIMED_BATCHES) if size <= problem.n_input_rows]


def _takes_split_k(graph: CommandGraph, case: MatmulCase, n_tokens: int) -> bool:
    """Tell whether the split-K kernel takes the place of the one for `case`."""
    facts = graph.facts
    if case.n_experts or n_tokens == 1 or not split_k.is_offered(facts, case.format):
        return False
    # A batch of any size asks for the trial, because a smaller one may follow it.
    small_case = case._replace(is_prefill=False, is_small_batch=True)
    graph.tunable_ops[small_case] = None
    if not split_k.beats_prefill(facts.hardware, case.n_rows, n_tokens):
        return False
    if case.is_prefill and facts.overrides.matmul == "onednn":
        return False
    variant = variant_name(split_k.CANDIDATE, case.format, routed=False)
    if n_tokens > split_k.MAX_TUNED_TOKENS:
        return facts.allows(variant)
    return facts.pick(small_case.tuning_key, small_batch_variants(case.format)) == variant


def _choose(facts: DeviceFacts, case: MatmulCase) -> tuple[str, str | None]:
    """Return the provider and the candidate for `case`."""
    if not case.is_prefill:
        return "own", None
    onednn_forced = facts.overrides.matmul == "onednn" and not case.n_experts
    if onednn_forced and case.format == F32:
        warnings.warn(
            "SYCLAMA_MATMUL=onednn leaves f32 weights to our own kernel, which keeps them exact", stacklevel=1
        )
    variants = prefill_variants(facts, case.format, routed=case.n_experts > 0, int8=case.int8)
    variant = facts.pick(case.tuning_key, dict.fromkeys([*timed_variants(facts, case), *variants]))
    if variant:
        return variants[variant]
    if onednn_forced and case.format != F32:
        obstacle = "failed" if variants else "has no optimized kernel"
        raise Error(f"oneDNN {obstacle} on {facts.hardware.name} for the {case.tuning_key}; unset SYCLAMA_MATMUL")
    return "own", None


def _add_onednn_probes(graph: CommandGraph, first_step: int, choices: Mapping[Subproblem, str | None]) -> None:
    """Have the oneDNN primitives from `first_step` on created before the graph runs.

    oneDNN may refuse a shape that the tuner did not try. Its variants are then rejected, and others take their place.
    """
    variants = tuple(
        variant_name(candidate or "", subproblem.slab.format, routed=False) for subproblem, candidate in choices.items()
    )
    new_steps = CommandGraph(graph.facts)
    new_steps.steps = graph.steps[first_step:]
    graph.probes += [Probe(variants, call.primitive) for call in onednn.calls_in(new_steps)]
