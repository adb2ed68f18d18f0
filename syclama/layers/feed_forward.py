"""Gated feed-forward blocks: one for all tokens, or a mixture of experts."""

from graphs.rows import Rows
from graphs.rowwise import Function, Pending, gated
from syclama.layers.decoder import Decoder
from syclama.runtime.forward import Forward


class _Gated:
    """Ranks divide the inner width, in whole blocks of the matrix that reads it."""

    def __init__(
        self, model: Decoder, index: int, function: Function, width: int, suffix: str, n_experts: int = 0
    ) -> None:
        step = model.weights.block_size(f"blk.{index}.ffn_down{suffix}")
        inner, self.function = model.weights.part.share(width, step, index, "feed-forward columns"), function
        self.gate_up = model.projection(
            index, model.width, n_experts, **{f"ffn_{n}{suffix}": inner for n in ("gate", "up")}
        )
        self.down = model.projection(index, inner, n_experts, **{f"ffn_down{suffix}": model.width})


class FeedForward(_Gated):
    def __init__(self, model: Decoder, index: int, function: Function = Function.SWIGLU) -> None:
        super().__init__(model, index, function, model.layer_size("feed_forward_length", index), "")

    def __call__(self, step: Forward, x: Pending, onto: Rows | None = None) -> Rows:
        return step.project(gated(self.function, *step.matmul(x, self.gate_up)), self.down, onto)


class Mixture:
    """Each token goes to its best experts, and to a `shared` one behind a gate if there is one."""

    def __init__(self, model: Decoder, index: int, function: Function = Function.SWIGLU, shared: bool = False) -> None:
        self._n_experts, self._n_used = model.size("expert_count"), model.size("expert_used_count")
        if self._n_used > self._n_experts:
            raise model.weights.fault(f"a token cannot go to {self._n_used} of {self._n_experts} experts")

        def block(suffix: str, n_experts: int) -> _Gated:
            width = model.weights.tensor(f"blk.{index}.ffn_down{suffix}.weight").shape[-1]
            return _Gated(model, index, function, width, suffix, n_experts)

        scores = {"ffn_gate_inp": self._n_experts} | ({"ffn_gate_inp_shexp": 1} if shared else {})
        self._router = model.projection(index, model.width, **scores)
        self._experts, self._shared = block("_exps", self._n_experts), block("_shexp", 0) if shared else None
        self._index, self._width, self._on_host = index, model.width, model.weights.part.sends_experts(index)
        model.mixtures[index] = self._for_card

    def __call__(
        self, step: Forward, x: Pending, onto: Rows | None = None, router_input: Pending | None = None
    ) -> Rows:
        scores, *gate = step.matmul(router_input or x, self._router)
        shared = None
        if self._shared:
            inner = gated(self._shared.function, *step.matmul(x, self._shared.gate_up))
            shared = step.matmul(inner, self._shared.down)[0], gate[0]
        out, partial = onto or Rows.scratch(x.x.count, self._width), self._experts.down.partial
        if self._on_host:
            step.combine(None, step.host_experts(self._index, x, scores), out, onto is not None, shared)
        else:
            self._route(step, x, scores, out, onto is not None and step.adds_base(partial), shared)
        return step.summed(out) if partial else out

    def _route(
        self,
        step: Forward,
        x: Rows | Pending,
        scores: Rows,
        out: Rows,
        accumulate: bool,
        shared: tuple[Rows, Rows] | None,
    ) -> None:
        routes, experts = step.route(scores, self._n_used), self._experts
        inner = gated(experts.function, *step.matmul(x, experts.gate_up, routes=routes))
        step.combine(routes, step.matmul(inner, experts.down, routes=routes)[0], out, accumulate, shared)

    def _for_card(self, step: Forward) -> None:
        x, scores = step.receive("x", self._width), step.receive("scores", self._n_experts)
        self._route(step, x, scores, out := Rows.scratch(x.count, self._width), False, None)
        step.send(routed=out)
