"""Gemma 4's assistant is a draft head for speculative decoding, made of a few narrow Gemma 4 layers.

Its input is a token's embedding and the hidden state of the target, which is the model that it drafts for. It has no
KV cache: each layer attends to the cache of the target's last layer with the same window.
"""

from syclama.layers import Rows, SharedKV, Step
from syclama.layers.network import AttentionState, Network
from syclama.models.gemma4 import Gemma4
from syclama.weights import Weights


class Gemma4Assistant(Gemma4):
    """The `gemma4-assistant` architecture."""

    uses_target_cache = True

    def __init__(self, weights: Weights, target: Network) -> None:
        super().__init__(weights, target)
        self._check_target(target)
        # These token clusters only let the reference skip some rows of the output layer. We compute all rows.
        weights.ignore("masked_embd")
        for layer, state in enumerate(target.states):
            if isinstance(state, AttentionState) and state.kv_source_layer is None:
                self.kv_by_window[state.window] = SharedKV(layer, state.n_kv_heads)
        self._check_placement(target)

        # The assistant's own table is only its tied output layer. Its input uses the target's embeddings.
        self.embeddings = weights.embedding_table("token_embd", self.n_vocab, self.n_embd)
        self.declare_layers()
        self.declare_output()
        self.embeddings = target.embeddings
        self.embedding_factor = target.embedding_factor

        self._input_proj = weights.projection("nextn.", 2 * target.n_embd, {"pre_projection": self.n_embd})
        self._hidden_proj = weights.projection("nextn.", self.n_embd, {"post_projection": target.n_embd})
        self._check_head_sizes(target)

    def _check_target(self, target: Network) -> None:
        if target.architecture != "gemma4" or self.hparams.size("embedding_length_out") != target.n_embd:
            raise self.weights.error(f"this assistant is for another model than {target.weights.file.path.name}")

    def _check_placement(self, target: Network) -> None:
        weights = target.weights
        if weights.shard.size > 1:
            raise self.weights.error("an assistant reads its model's caches, so it cannot run with several ranks")
        first_read = min(shared.layer for shared in self.kv_by_window.values())
        has_embeddings = weights.holds(target.embeddings) or weights.is_offloaded(target.embeddings)
        if not weights.shard.runs_layer(first_read) or not has_embeddings:
            raise self.weights.error(
                f"an assistant reads its model's embeddings, and its caches from layer {first_read} on, so those must "
                "be on the last card; change -ngl or -ts"
            )

    def _check_head_sizes(self, target: Network) -> None:
        for state in self.states:
            assert isinstance(state, AttentionState) and state.kv_source_layer is not None
            cached = target.states[state.kv_source_layer]
            assert isinstance(cached, AttentionState)
            if cached.head_dim != state.head_dim:
                raise self.weights.error(
                    f"its heads of {state.head_dim} do not suit {target.weights.file.path.name}, whose heads have "
                    f"{cached.head_dim} values; use the assistant that was made for that model"
                )

    def count_layers(self) -> int:
        n_layers = self.hparams.size("block_count")
        self.weights.tensor(f"blk.{n_layers - 1}.attn_norm.weight")  # This fails early if the count is too large.
        return n_layers

    def first_layer_input(self, step: Step, x: Rows) -> Rows:
        """Concatenate the embedding and the target's hidden state, and project them down to the assistant's width."""
        concatenated = Rows.scratch(x.count, 2 * x.width)
        left, right = concatenated.split_columns(x.width, x.width)
        step.copy(x, out=left)
        step.copy(step.target_hidden_states(), out=right)
        return step.matmul(concatenated, self._input_proj)[0]

    def hidden_state(self, step: Step, x: Rows, out: Rows) -> None:
        """Project back up to the target's width, so that the result can be the input of the next draft step."""
        step.matmul(self.output_norm(x), self._hidden_proj, out)
