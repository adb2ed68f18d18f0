"""Feed-forward blocks: one for all tokens, or a mixture of experts."""

from graphs.moe import Router, Routes
from graphs.rows import Rows
from graphs.rowwise import LazyRows, RowFunction, gated
from syclama.layers.decoder import Decoder
from syclama.layers.step import SharedExpert, Step
from syclama.weights import Parts

_SOFTMAX, _SIGMOID = 1, 2  # values of `expert_gating_func`


class _TwoMatrices:
    """The inner width is divisible, in whole blocks of the matrix that reads it."""

    def __init__(
        self, model: Decoder, index: int, function: RowFunction, suffix: str, n_experts: int = 0, width: int = 0
    ) -> None:
        weights, self.width, self._function = model.weights, width or model.n_embd, function
        down, gate, up = (f"ffn_{name}{suffix}" for name in ("down", "gate", "up"))
        size = (
            weights.tensor(f"blk.{index}.{down}.weight").shape[-1]
            if suffix
            else model.layer_size("feed_forward_length", index)
        )
        inner = weights.divisible_columns(
            size, weights.block_size(f"blk.{index}.{down}"), index, "feed-forward columns"
        )
        rows: dict[str, Parts] = {gate: inner, up: inner} if function.has_gate else {up: inner}
        if model.gate_is_in_up:
            rows = {up: [inner, inner]}
        self._up = model.projection(index, self.width, n_experts, **rows)
        self.down = model.projection(index, inner, n_experts, **{down: self.width})

    def inner(self, step: Step, x: Rows | LazyRows, routes: Routes | None = None) -> LazyRows:
        return gated(self._function, *step.matmul(x, self._up, routes=routes))


class FeedForward(_TwoMatrices):
    def __init__(
        self, model: Decoder, index: int, function: RowFunction = RowFunction.SWIGLU, suffix: str = ""
    ) -> None:
        super().__init__(model, index, function, suffix)

    def __call__(self, step: Step, x: LazyRows, onto: Rows | None = None) -> Rows:
        return step.project(self.inner(step, x), self.down, onto)


def _expert_counts(model: Decoder) -> tuple[int, int]:
    n_experts, n_used = model.size("expert_count"), model.size("expert_used_count")
    if n_used > n_experts:
        raise model.weights.fault(f"a token cannot go to {n_used} of {n_experts} experts")
    return n_experts, n_used


def read_router(model: Decoder, index: int, sigmoid: bool) -> Router:
    """Of the mixtures that describe their own. It is `sigmoid` if the file does not say."""
    (n_experts, n_used), weights = _expert_counts(model), model.weights
    gating = model.count("expert_gating_func") or (_SIGMOID if sigmoid else _SOFTMAX)
    if gating not in (_SOFTMAX, _SIGMOID):
        raise weights.fault(f"its experts' gating function {gating} is neither softmax nor sigmoid")
    n_groups = model.count("expert_group_count") or 1
    n_groups_used = min(model.count("expert_group_used_count") or n_groups, n_groups)
    if n_experts % n_groups or n_experts // n_groups * n_groups_used < n_used:
        raise weights.fault(
            f"a token cannot go to {n_used} of {n_experts} experts in {n_groups_used} of {n_groups} groups"
        )
    name = f"blk.{index}.exp_probs_b.bias"
    biases = weights.vector(name, n_experts) if name in weights else None
    normalized, factor = model.flag("expert_weights_norm", False), model.real("expert_weights_scale", 0.0) or 1.0
    return Router(n_used, gating == _SIGMOID, normalized, factor, biases, n_groups, n_groups_used)


class _Experts(_TwoMatrices):
    def __init__(self, model: Decoder, index: int, function: RowFunction, router: Router | None, width: int) -> None:
        self.n_experts, n_used = _expert_counts(model)
        self._router = router or Router(n_used)
        super().__init__(model, index, function, "_exps", self.n_experts, width)

    def __call__(
        self, step: Step, x: Rows | LazyRows, scores: Rows, out: Rows, add: bool, shared: SharedExpert
    ) -> None:
        routes = step.route(scores, self._router)
        step.combine(routes, step.matmul(self.inner(step, x, routes), self.down, routes=routes)[0], out, add, shared)


class MoE:
    """Each token goes to its best experts, and to a shared one if there is one, which may be behind a gate.

    The others may work in a narrower width than the model's.
    """

    def __init__(
        self, model: Decoder, index: int, function: RowFunction = RowFunction.SWIGLU, router: Router | None = None
    ) -> None:
        def has(name: str) -> bool:
            return f"blk.{index}.ffn_{name}.weight" in model.weights

        narrow = model.size("moe_latent_size") if has("latent_down") else 0
        rows = {"ffn_gate_inp": _expert_counts(model)[0]} | ({"ffn_gate_inp_shexp": 1} if has("gate_inp_shexp") else {})
        self._router = model.projection(index, model.n_embd, **rows)
        self._index, model.experts[index] = index, _Experts(model, index, function, router, narrow)
        self._shared = FeedForward(model, index, function, "_shexp") if has("down_shexp") else None
        self._narrow = model.projection(index, model.n_embd, ffn_latent_down=narrow) if narrow else None
        self._widen = model.projection(index, narrow, ffn_latent_up=model.n_embd) if narrow else None

    def __call__(self, step: Step, x: LazyRows, onto: Rows | None = None, router_input: LazyRows | None = None) -> Rows:
        scores, *gate = step.matmul(router_input or x, self._router)
        if self._narrow and self._widen:
            routed = step.moe(self._index, LazyRows(step.matmul(x, self._narrow)[0]), scores, None, None)
            return step.project(routed, self._widen, self._shared(step, x, onto) if self._shared else onto)
        shared = None
        if self._shared:
            shared = step.matmul(self._shared.inner(step, x), self._shared.down)[0], gate[0] if gate else None
        return step.moe(self._index, x, scores, onto, shared)
