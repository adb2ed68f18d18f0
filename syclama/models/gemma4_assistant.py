"""Gemma 4's assistant: a few narrow blocks that guess its next tokens from its hidden state and its own caches."""

from graphs.rows import Rows
from syclama.layers.network import AttentionState, Network
from syclama.layers.step import Step
from syclama.models.gemma4 import Gemma4
from syclama.weights import Weights


class Gemma4Assistant(Gemma4):
    borrows = True

    def __init__(self, weights: Weights, main: Network) -> None:
        super().__init__(weights, main)
        if main.architecture != "gemma4" or self.size("embedding_length_out") != main.width:
            raise weights.fault(f"this assistant is for another model than {main.weights.file.path.name}")
        if (
            not main.weights.holds(main.embeddings)
            or main.weights.share.size > 1
            or main.weights.share.offload.n_layers
        ):
            raise weights.fault("an assistant reads its model's caches, so all layers must run on one device")
        # The clusters only spare the reference some of the output layer's rows.
        weights.ignore("masked_embd")
        for index, state in enumerate(main.states):
            if isinstance(state, AttentionState) and state.source is None:
                self.lenders[state.window] = index, state.n_kv_heads
        self.embeddings = weights.table("token_embd", self.n_vocab, self.width)
        self.declare_blocks()
        self.declare_output()
        self.embeddings, self.embedding_factor = main.embeddings, main.embedding_factor
        self._narrow = weights.projection("nextn.", 2 * main.width, {"pre_projection": self.width})
        self._widen = weights.projection("nextn.", self.width, {"post_projection": main.width})
        for own in self.states:
            assert isinstance(own, AttentionState) and own.source is not None
            if getattr(main.states[own.source], "head_dim", None) != own.head_dim:
                raise weights.fault(f"its heads of {own.head_dim} do not suit {main.weights.file.path.name}")

    def count_layers(self) -> int:
        self.weights.tensor(f"blk.{self.size('block_count') - 1}.attn_norm.weight")
        return self.size("block_count")

    def enter(self, step: Step, x: Rows) -> Rows:
        both = Rows.scratch(x.count, 2 * x.width)
        for rows, half in zip((x, step.carried()), both.split_columns(x.width, x.width), strict=True):
            step.norm_gate_add(rows, out=half)
        return step.matmul(both, self._narrow)[0]

    def hidden_state(self, step: Step, x: Rows, out: Rows) -> None:
        step.matmul(self.final_norm(x), self._widen, out)
