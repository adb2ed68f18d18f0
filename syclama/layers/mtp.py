"""Multi-token prediction (MTP): a model's own draft head for speculative decoding.

The head is one more layer, stored after the target model's last. From the target's hidden state at position i and the
token at position i + 1, it predicts the token at position i + 2.
"""

from collections.abc import Sequence

from graphs.norm import Norm
from graphs.rows import Rows
from syclama.layers.decoder import Decoder
from syclama.layers.network import Network
from syclama.layers.norm import RMSNorm
from syclama.layers.step import Step
from syclama.weights import Weights


def mtp_prefix(target: Network) -> str:
    """Return the start of the names of the head's tensors."""
    return f"blk.{len(target.states)}."


class MtpHead(Network):
    """A network of one layer. It shares the target's embeddings and output layer, unless the file has others for it."""

    def __init__(self, weights: Weights, target: Decoder) -> None:
        super().__init__(weights)
        self.target = target
        self.n_vocab = target.n_vocab
        self.n_embd = target.n_embd
        self.n_streams = target.n_streams
        self.n_ctx_train = target.n_ctx_train
        self.suppressed_tokens = target.suppressed_tokens
        # The head's layer is built like the target's, so a second instance of the target's class makes it. Given a
        # target, that class's constructor only reads sizes, and declares no layers of its own.
        builder = type(target)(weights, target)
        if builder.n_streams != target.n_streams:
            raise weights.error(f"this head is for another model than {target.weights.file.path.name}")
        self.experts = builder.experts
        layer = target.n_layers
        prefix = f"{mtp_prefix(target)}nextn."

        if f"{prefix}embed_tokens.weight" in weights:
            self.embeddings = weights.embedding_table(f"{prefix}embed_tokens", self.n_vocab, self.n_embd)
        elif target.weights.holds(target.embeddings) or target.weights.is_offloaded(target.embeddings):
            self.embeddings = target.embeddings
        else:  # The target's embeddings are on another device.
            self.embeddings = weights.embedding_table("token_embd", self.n_vocab, self.n_embd)

        self._embedding_norm = builder.norm(layer, "nextn.enorm")
        self.declare_norms(builder, prefix)
        self._input_proj = weights.projection(prefix, 2 * self.n_embd, {"eh_proj": self.n_embd})
        self._block = builder.make_layer(layer)
        # The head's layer keeps its index in the file, so the entries before it are empty.
        self.states = [*[None] * layer, self._block.state]
        self.layers = [layer]

        if f"{prefix}shared_head_head.weight" in weights:
            self.output = weights.projection(prefix, self.n_embd, {"shared_head_head": self.n_vocab})
        else:
            self.output = target.output

    def declare_norms(self, builder: Decoder, prefix: str) -> None:
        """Declare the norm of the target's hidden state, and the one before the output layer."""
        weights = self.weights
        self._hidden_norm = Norm(weights.vector(f"{prefix}hnorm.weight", self.n_embd), builder.epsilon)
        norm_name = f"{prefix}shared_head_norm.weight"
        if norm_name not in weights:
            norm_name = "output_norm.weight"
        self.output_norm = RMSNorm(weights.vector(norm_name, self.n_embd), builder.epsilon)

    def first_layer_input(self, step: Step, x: Rows) -> Rows:
        """Concatenate the normalized embedding and the target's normalized hidden state, and project them."""
        concatenated = Rows.scratch(x.count, 2 * self.n_embd)
        left, right = concatenated.split_columns(self.n_embd, self.n_embd)
        step.norm(x, self._embedding_norm, out=left)
        step.norm(step.target_hidden_states(), self._hidden_norm, out=right)
        return step.matmul(concatenated, self._input_proj)[0]

    def mix(self, step: Step, layer: int, x: Rows) -> Rows:
        return self._block.mix(step, x)

    def finish(self, step: Step, layer: int, x: Rows, mixed: Rows, per_layer_input: Rows | None) -> None:
        self._block.finish(step, x, mixed)

    def logits(self, step: Step, x: Rows, out: Rows, tokens: Sequence[range] | None = None) -> None:
        step.matmul(self.output_norm(x), self.output.only_rows(tokens), out)
