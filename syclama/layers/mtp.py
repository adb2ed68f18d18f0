"""A model's own draft head: one more block, which guesses a token from the hidden state two before it and the one
between. Publishers call it multi-token prediction."""

from graphs.norm import Norm
from graphs.rows import Rows
from syclama.layers.decoder import Decoder
from syclama.layers.network import Network
from syclama.layers.step import Step
from syclama.weights import Weights


def head_prefix(target: Network) -> str:
    return f"blk.{len(target.states)}."


class MtpHead(Network):
    def __init__(self, weights: Weights, target: Decoder) -> None:
        """It uses the embeddings and output layer of `target`, unless it has its own or they are on another device."""
        super().__init__(weights)
        model, index, width = type(target)(weights, target), target.n_layers, target.n_embd
        self.target, self.experts, self.suppressed_tokens = target, model.experts, target.suppressed_tokens
        self.n_vocab, self.n_embd, self.n_ctx_train = target.n_vocab, width, target.n_ctx_train
        own = f"{head_prefix(target)}nextn."

        def first_of(*names: str) -> str:
            return next((name for name in names if f"{name}.weight" in weights), names[-1])

        table = first_of(f"{own}embed_tokens", "token_embd")
        shares_table = table == "token_embd" and target.weights.holds(target.embeddings)
        self.embeddings = target.embeddings if shares_table else weights.table(table, self.n_vocab, width)
        self._norms = model.norm(index, "nextn.enorm"), model.norm(index, "nextn.hnorm")
        self._join = weights.projection(own, 2 * width, {"eh_proj": width})
        self._block = model.block(index)
        self.states = [*[None] * index, self._block.state]
        norm = first_of(f"{own}shared_head_norm", "output_norm")
        self.output_norm = Norm(weights.vector(f"{norm}.weight", width), model.epsilon)
        has_output = f"{own}shared_head_head.weight" in weights
        self._output = (
            weights.projection(own, width, {"shared_head_head": self.n_vocab}) if has_output else target.output
        )

    @property
    def layers(self) -> range:
        return range(len(self.states))[-1:]

    def first_layer_input(self, step: Step, x: Rows) -> Rows:
        both = Rows.scratch(x.count, 2 * self.n_embd)
        for rows, norm, half in zip(
            (x, step.target_hidden_states()), self._norms, both.split_columns(self.n_embd, self.n_embd), strict=True
        ):
            step.norm_gate_add(rows, norm, out=half)
        return step.matmul(both, self._join)[0]

    def mix(self, step: Step, layer: int, x: Rows) -> Rows:
        return self._block.mix(step, x)

    def finish(self, step: Step, layer: int, x: Rows, mixed: Rows, side: Rows | None) -> None:
        self._block.finish(step, x, mixed)

    def logits(self, step: Step, x: Rows, out: Rows) -> None:
        step.matmul(self.final_norm(x), self._output, out)
