"""Gated feed-forward blocks: one for all tokens, or a mixture of experts."""

from graphs.rows import Rows
from graphs.rowwise import Function, Pending, gated
from syclama.layers.decoder import Decoder
from syclama.layers.step import Shared, Step


class _Gated:
    """The inner width is divisible, in whole blocks of the matrix that reads it."""

    def __init__(
        self, model: Decoder, index: int, function: Function, width: int, suffix: str, n_experts: int = 0
    ) -> None:
        step = model.weights.block_size(f"blk.{index}.ffn_down{suffix}")
        inner, self.function = model.weights.divisible_columns(width, step, index, "feed-forward columns"), function
        self.gate_up = model.projection(
            index, model.width, n_experts, **{f"ffn_{n}{suffix}": inner for n in ("gate", "up")}
        )
        self.down = model.projection(index, inner, n_experts, **{f"ffn_down{suffix}": model.width})


class FeedForward(_Gated):
    def __init__(self, model: Decoder, index: int, function: Function = Function.SWIGLU) -> None:
        super().__init__(model, index, function, model.layer_size("feed_forward_length", index), "")

    def __call__(self, step: Step, x: Pending, onto: Rows | None = None) -> Rows:
        return step.project(gated(self.function, *step.matmul(x, self.gate_up)), self.down, onto)


def _inner_width(model: Decoder, index: int, suffix: str) -> int:
    return model.weights.tensor(f"blk.{index}.ffn_down{suffix}.weight").shape[-1]


def _expert_counts(model: Decoder) -> tuple[int, int]:
    n_experts, n_used = model.size("expert_count"), model.size("expert_used_count")
    if n_used > n_experts:
        raise model.weights.fault(f"a token cannot go to {n_used} of {n_experts} experts")
    return n_experts, n_used


class _Experts(_Gated):
    def __init__(self, model: Decoder, index: int, function: Function) -> None:
        self.n_experts, self._n_used = _expert_counts(model)
        super().__init__(model, index, function, _inner_width(model, index, "_exps"), "_exps", self.n_experts)

    def __call__(self, step: Step, x: Rows | Pending, scores: Rows, out: Rows, add: bool, shared: Shared) -> None:
        routes = step.route(scores, self._n_used)
        inner = gated(self.function, *step.matmul(x, self.gate_up, routes=routes))
        step.combine(routes, step.matmul(inner, self.down, routes=routes)[0], out, add, shared)


class Mixture:
    """Each token goes to its best experts, and to a `shared` one behind a gate if there is one."""

    def __init__(self, model: Decoder, index: int, function: Function = Function.SWIGLU, shared: bool = False) -> None:
        scores = {"ffn_gate_inp": _expert_counts(model)[0]} | ({"ffn_gate_inp_shexp": 1} if shared else {})
        self._router = model.projection(index, model.width, **scores)
        self._index, model.experts[index] = index, _Experts(model, index, function)
        self._shared = (
            _Gated(model, index, function, _inner_width(model, index, "_shexp"), "_shexp") if shared else None
        )

    def __call__(self, step: Step, x: Pending, onto: Rows | None = None, router_input: Pending | None = None) -> Rows:
        scores, *gate = step.matmul(router_input or x, self._router)
        shared = None
        if self._shared:
            inner = gated(self._shared.function, *step.matmul(x, self._shared.gate_up))
            shared = step.matmul(inner, self._shared.down)[0], gate[0]
        return step.mixture(self._index, x, scores, onto, shared)
