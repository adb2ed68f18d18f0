"""Gemma 4's assistant: a few narrow blocks that guess its next tokens from its hidden state and its own caches."""

from graphs.rows import Rows
from syclama.layers.network import AttentionState, Network
from syclama.layers.step import Step
from syclama.models.gemma4 import Gemma4
from syclama.weights import Weights


class Gemma4Assistant(Gemma4):
    uses_target_cache = True

    def __init__(self, weights: Weights, target: Network) -> None:
        super().__init__(weights, target)
        if target.architecture != "gemma4" or self.size("embedding_length_out") != target.n_embd:
            raise weights.fault(f"this assistant is for another model than {target.weights.file.path.name}")
        if (
            not target.weights.holds(target.embeddings)
            or target.weights.shard.size > 1
            or target.weights.shard.offload.n_layers
        ):
            raise weights.fault("an assistant reads its model's caches, so all layers must run on one device")
        # The clusters only spare the reference some of the output layer's rows.
        weights.ignore("masked_embd")
        for index, state in enumerate(target.states):
            if isinstance(state, AttentionState) and state.kv_source_layer is None:
                self.lenders[state.window] = index, state.n_kv_heads
        self.embeddings = weights.table("token_embd", self.n_vocab, self.n_embd)
        self.declare_blocks()
        self.declare_output()
        self.embeddings, self.embedding_factor = target.embeddings, target.embedding_factor
        self._narrow = weights.projection("nextn.", 2 * target.n_embd, {"pre_projection": self.n_embd})
        self._widen = weights.projection("nextn.", self.n_embd, {"post_projection": target.n_embd})
        for own in self.states:
            assert isinstance(own, AttentionState) and own.kv_source_layer is not None
            if getattr(target.states[own.kv_source_layer], "head_dim", None) != own.head_dim:
                raise weights.fault(f"its heads of {own.head_dim} do not suit {target.weights.file.path.name}")

    def count_layers(self) -> int:
        self.weights.tensor(f"blk.{self.size('block_count') - 1}.attn_norm.weight")
        return self.size("block_count")

    def first_layer_input(self, step: Step, x: Rows) -> Rows:
        both = Rows.scratch(x.count, 2 * x.width)
        for rows, half in zip((x, step.target_hidden_states()), both.split_columns(x.width, x.width), strict=True):
            step.norm_gate_add(rows, out=half)
        return step.matmul(both, self._narrow)[0]

    def hidden_state(self, step: Step, x: Rows, out: Rows) -> None:
        step.matmul(self.final_norm(x), self._widen, out)
