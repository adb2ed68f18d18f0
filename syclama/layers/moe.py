"""The mixture of experts (MoE): a router sends each token to a few of many feed-forward networks."""

from graphs.moe import Router, SharedExpert
from graphs.rows import Rows
from graphs.rowwise import LazyRows
from syclama.layers.decoder import Decoder
from syclama.layers.feed_forward import Activation, FeedForward, FeedForwardWeights
from syclama.layers.step import ExpertWeights, Step
from syclama.weights import Projection

# These are the values of GGUF's `expert_gating_func`.
_SOFTMAX = 1
_SIGMOID = 2


class MoE:
    """An MoE layer. The file's tensors decide which of these optional parts it has:

    - `ffn_*_shexp` is a shared expert, which every token goes through.
    - `ffn_gate_inp_shexp` is a sigmoid gate on the shared expert's output.
    - `ffn_latent_down` and `ffn_latent_up` let the routed experts work in a width smaller than n_embd.
    """

    def __init__(
        self,
        model: Decoder,
        layer: int,
        activation: Activation = Activation.SWIGLU,
        router: Router | None = None,
        has_router_input: bool = False,
    ) -> None:
        """Declare the weights. The default `router` takes a softmax over the top experts' logits, as Mixtral does.

        With `has_router_input`, the router reads other rows than the experts do, and the caller uses `compute`.
        """
        self._layer = layer
        is_latent = model.has_tensor(layer, "ffn_latent_down")
        latent_width = model.hparams.size("moe_latent_size") if is_latent else 0

        n_experts, _ = _read_expert_counts(model)
        router_outputs = {"ffn_gate_inp": n_experts}
        if model.has_tensor(layer, "ffn_gate_inp_shexp"):
            router_outputs["ffn_gate_inp_shexp"] = 1
        self._router_proj = model.projection(layer, model.n_embd, **router_outputs)

        # The runtime looks the experts up on the model, because it may run them on another device.
        model.experts[layer] = self._experts = _RoutedExperts(model, layer, activation, router, latent_width)
        has_shared_expert = model.has_tensor(layer, "ffn_down_shexp")
        self._shared_expert = FeedForward(model, layer, activation, "_shexp") if has_shared_expert else None
        self._to_latent = model.projection(layer, model.n_embd, ffn_latent_down=latent_width) if is_latent else None
        self._from_latent = model.projection(layer, latent_width, ffn_latent_up=model.n_embd) if is_latent else None
        self.number = -1 if has_router_input else model.add_feed_forward(self)

    @property
    def projections(self) -> list[Projection]:
        routed = [self._router_proj, self._experts.gate_up, self._experts.down]
        shared = self._shared_expert.projections if self._shared_expert else []
        latent = [projection for projection in (self._to_latent, self._from_latent) if projection]
        return routed + shared + latent

    def __call__(self, step: Step, x: LazyRows, onto: Rows | None = None) -> Rows:
        """Return the output, [tokens, n_embd]. If `onto` is given, the output is added to it in place."""
        return step.feed_forward(self, x, onto)

    def compute(self, step: Step, x: LazyRows, onto: Rows | None, router_input: LazyRows | None = None) -> Rows:
        router_logits, *shared_gate = step.matmul(router_input or x, self._router_proj)

        if self._to_latent and self._from_latent:
            (latent,) = step.matmul(x, self._to_latent)
            routed = step.moe(self._layer, LazyRows(latent), router_logits, None, None)
            if self._shared_expert:
                onto = self._shared_expert(step, x, onto)
            return step.project(routed, self._from_latent, onto)

        shared = None
        if self._shared_expert and self._shared_expert.down.partial:
            # `step.project` would all-reduce this output. This way, one all-reduce serves the routed experts too.
            (shared_output,) = step.matmul(self._shared_expert.hidden(step, x), self._shared_expert.down)
            shared = SharedExpert(shared_output, *shared_gate)
        elif self._shared_expert:
            shared = SharedExpert(self._shared_expert(step, x), *shared_gate)
        return step.moe(self._layer, x, router_logits, onto, shared)


class _RoutedExperts(FeedForwardWeights):
    """The experts that the router chooses among. Their matrices are stacked in the `ffn_*_exps` tensors."""

    def __init__(self, model: Decoder, layer: int, activation: Activation, router: Router | None, width: int) -> None:
        self.n_experts, n_used = _read_expert_counts(model)
        super().__init__(model, layer, activation, "_exps", self.n_experts, width)
        self.weights = ExpertWeights(router or Router(n_used), self.gate_up, activation, self.down)

    def __call__(
        self, step: Step, x: LazyRows, scores: Rows, out: Rows, add: bool, shared: SharedExpert | None
    ) -> None:
        step.routed_experts(self.weights, x, scores, out, add, shared)


def read_router(model: Decoder, layer: int, default_sigmoid: bool) -> Router:
    """Read a DeepSeek-style router: its gating function, expert groups, selection bias and weight scale.

    `default_sigmoid` chooses between sigmoid and softmax for a file that does not name its gating function.
    """
    hparams = model.hparams
    weights = model.weights
    n_experts, n_used = _read_expert_counts(model)

    gating = hparams.size_or_zero("expert_gating_func") or (_SIGMOID if default_sigmoid else _SOFTMAX)
    if gating not in (_SOFTMAX, _SIGMOID):
        raise weights.error(f"expert_gating_func is {gating}, and must be {_SOFTMAX} (softmax) or {_SIGMOID} (sigmoid)")

    n_groups = hparams.size_or_zero("expert_group_count") or 1
    n_groups_used = min(hparams.size_or_zero("expert_group_used_count") or n_groups, n_groups)
    if n_experts % n_groups or n_experts // n_groups * n_groups_used < n_used:
        raise weights.error(
            f"a token cannot go to {n_used} of {n_experts} experts in {n_groups_used} of {n_groups} groups"
        )

    bias_name = f"blk.{layer}.exp_probs_b.bias"
    return Router(
        n_used,
        sigmoid=gating == _SIGMOID,
        biases=weights.vector(bias_name, n_experts) if bias_name in weights else None,
        normalized=hparams.flag("expert_weights_norm", False),
        factor=hparams.number("expert_weights_scale", 0.0) or 1.0,
        n_groups=n_groups,
        n_groups_used=n_groups_used,
    )


def _read_expert_counts(model: Decoder) -> tuple[int, int]:
    """Return the number of experts, and the number that each token uses."""
    n_experts = model.hparams.size("expert_count")
    n_used = model.hparams.size("expert_used_count")
    if n_used > n_experts:
        raise model.weights.error(f"a token cannot go to {n_used} of {n_experts} experts")
    return n_experts, n_used
