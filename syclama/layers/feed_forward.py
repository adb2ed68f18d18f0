"""Gated feed-forward blocks: one for all tokens, or a mixture of experts."""

from graphs.rows import Rows
from graphs.rowwise import Function, Pending, gated
from syclama.layers.decoder import Decoder
from syclama.runtime.forward import Forward


class FeedForward:
    def __init__(
        self, model: Decoder, index: int, function: Function = Function.SWIGLU, width: int = 0, suffix: str = ""
    ) -> None:
        self._function, width = function, width or model.layer_size("feed_forward_length", index)
        self._gate_up = model.projection(index, model.width, **{f"ffn_gate{suffix}": width, f"ffn_up{suffix}": width})
        self._down = model.projection(index, width, **{f"ffn_down{suffix}": model.width})

    def __call__(self, step: Forward, x: Pending, onto: Rows | None = None) -> Rows:
        inner = gated(self._function, *step.matmul(x, self._gate_up))
        if onto is None:
            return step.matmul(inner, self._down)[0]
        step.add_matmul(onto, inner, self._down)
        return onto


class Mixture:
    """Each token goes to its best experts, and to a `shared` one behind a gate if there is one."""

    def __init__(self, model: Decoder, index: int, function: Function = Function.SWIGLU, shared: bool = False) -> None:
        n_experts, self._n_used, self._function = model.size("expert_count"), model.size("expert_used_count"), function
        if self._n_used > n_experts:
            raise model.weights.fault(f"a token cannot go to {self._n_used} of {n_experts} experts")
        width = model.weights.tensor(f"blk.{index}.ffn_down_exps.weight").shape[-1]
        scores = {"ffn_gate_inp": n_experts} | ({"ffn_gate_inp_shexp": 1} if shared else {})
        self._router = model.projection(index, model.width, **scores)
        self._gate_up = model.projection(index, model.width, n_experts, ffn_gate_exps=width, ffn_up_exps=width)
        self._down = model.projection(index, width, n_experts, ffn_down_exps=model.width)
        self._shared = None
        if shared:
            width = model.weights.tensor(f"blk.{index}.ffn_down_shexp.weight").shape[-1]
            self._shared = FeedForward(model, index, function, width, "_shexp")

    def __call__(
        self, step: Forward, x: Pending, onto: Rows | None = None, router_input: Pending | None = None
    ) -> Rows:
        scores, *gate = step.matmul(router_input or x, self._router)
        routes = step.route(scores, self._n_used)
        inner = gated(self._function, *step.matmul(x, self._gate_up, routes=routes))
        (results,) = step.matmul(inner, self._down, routes=routes)
        shared = (self._shared(step, x), gate[0]) if self._shared else None
        out = onto or Rows.scratch(x.x.count, results.width)
        step.combine(routes, results, out, onto is not None, shared)
        return out
