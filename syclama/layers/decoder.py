"""The base class of every architecture: token embeddings, a stack of layers, a final norm and an output layer."""

from abc import abstractmethod
from collections.abc import Sequence
from math import prod

from graphs.rows import Rows
from sycl_backend import Buffer
from syclama.layers.blocks import FeedForwardNetwork, Layer, Mixer, TransformerBlock
from syclama.layers.network import Network
from syclama.layers.norm import RMSNorm
from syclama.layers.step import Step
from syclama.weights import Extent, OutputRows, Projection, Weights


def is_nth_layer(layer: int, n: int) -> bool:
    """Return whether `layer` is one of every `n`-th layer. For n = 4, these have the indices 3, 7, 11 and so on."""
    return (layer + 1) % n == 0


class Decoder(Network):
    """An architecture subclasses this, and defines `make_layer` and usually `setup`.

    To declare a tensor is to check its shape against the file's header and to reserve its place. No data is read yet.
    """

    final_logit_softcap = 0.0
    epsilon_keys: tuple[str, ...] = ("attention.layer_norm_rms_epsilon",)
    """The norms' epsilon is read from the first of these keys that the file has."""
    first_norm = "attn_norm"
    """Every layer has a tensor of this name."""
    has_fused_gate_up = False
    """Whether `ffn_up` holds the gate's rows too, as its first half."""
    supports_mtp = False
    """Whether a file may have a multi-token prediction (MTP) block after its last layer, to draft with."""

    def __init__(self, weights: Weights, target: Network | None = None) -> None:
        """Declare the whole model. For a draft head of `target`, only read the sizes: the head declares the rest."""
        super().__init__(weights)
        self.target = target
        self.n_embd = self.hparams.size("embedding_length")
        self.n_ctx_train = self.hparams.size("context_length")
        epsilon_key = next((key for key in self.epsilon_keys if key in self.hparams), self.epsilon_keys[0])
        self.epsilon = self.hparams.number(epsilon_key)
        self.n_vocab = target.n_vocab if target else weights.tensor("token_embd.weight").shape[0]
        listed = weights.file.get("tokenizer.ggml.suppress_tokens", list, [])
        self.suppressed_tokens = [token for token in listed if isinstance(token, int) and 0 <= token < self.n_vocab]
        self.n_layers = self.count_layers()
        self.setup()
        if not target:
            self.embeddings = weights.embedding_table("token_embd", self.n_vocab, self.n_embd)
            self.declare_layers()
            self.declare_output()

    # An architecture overrides these.

    def setup(self) -> None:
        """Read what all layers have in common, such as RoPE. This runs once, before `make_layer`."""

    @abstractmethod
    def make_layer(self, layer: int) -> Layer:
        """Declare the layer with this index, whose tensors are named `blk.<layer>.*`."""

    def count_layers(self) -> int:
        """Return the number of layers. The file's `block_count` includes its MTP blocks, and this does not."""
        n_blocks = self.hparams.size("block_count")
        n_mtp_blocks = self.hparams.size_or_zero("nextn_predict_layers")
        if n_mtp_blocks >= n_blocks or n_mtp_blocks > len(self.weights.file.tensors):
            raise self.weights.error(
                f"nextn_predict_layers says that {n_mtp_blocks} of its {n_blocks} blocks are for multi-token "
                "prediction, which is more than the file can hold beside the model's layers"
            )
        n_layers = n_blocks - n_mtp_blocks
        if self.target:
            if n_layers != len(self.target.states) or self.n_embd != self.target.n_embd:
                raise self.weights.error(f"this head is for another model than {self.target.weights.file.path.name}")
            return n_layers
        self.weights.ignore(*(f"blk.{layer}." for layer in range(n_layers, n_blocks)))
        # A damaged block_count must fail here, before anything builds a list of that length.
        for layer in range(n_layers):
            self.weights.tensor(f"blk.{layer}.{self.first_norm}.weight")
        return n_layers

    def declare_layers(self) -> None:
        self.blocks = [self.make_layer(layer) for layer in range(self.n_layers)]
        self.states = [block.state for block in self.blocks]

    def declare_final_norm(self) -> None:
        self.output_norm = RMSNorm(self.weights.vector("output_norm.weight", self.n_embd), self.epsilon)

    def declare_output(self) -> None:
        """Declare the final norm, and then a reranker's classifier, an output matrix or the tied embeddings."""
        weights = self.weights
        self.declare_final_norm()
        if "cls.output.weight" in weights:
            weights.ignore("output.weight")
            self.n_scores = prod(weights.tensor("cls.output.weight").shape[:-1])
            self.output = weights.projection("", self.n_embd, {"cls.output": self.n_scores})
        elif "output.weight" in weights:
            self.output = weights.projection("", self.n_embd, {"output": self.n_vocab})
        else:
            self.output = weights.tied_output(self.embeddings)

    # These help to declare a layer. A tensor's `name` is the middle of `blk.<layer>.<name>.weight`.

    def layer_size(self, key: str, layer: int, default: int | None = None) -> int:
        """Return a hyperparameter that the file may give once, or once for each layer."""
        sizes = self.hparams.per_layer(key, self.n_layers)
        if sizes is None:
            return self.hparams.size(key, default)
        # An MTP block comes after the last layer, and has that layer's sizes.
        size = sizes[min(layer, self.n_layers - 1)]
        if not size:
            raise self.weights.error(f"{self.architecture}.{key} is 0 for layer {layer}, and must be positive")
        return size

    def sliding_window(self, layer: int, full_attention_every: int) -> int | None:
        """Return a layer's window, or None for full attention. A pattern in the file wins over the argument."""
        key = "attention.sliding_window_pattern"
        pattern = self.hparams.per_layer(key, self.n_layers)
        is_full = not pattern[layer] if pattern else is_nth_layer(layer, self.hparams.size(key, full_attention_every))
        if is_full:
            return None
        return self.hparams.size_or_zero("attention.sliding_window") or None

    def has_tensor(self, layer: int, name: str) -> bool:
        return f"blk.{layer}.{name}.weight" in self.weights

    def vector(self, layer: int, name: str, size: Extent | None = None) -> Buffer:
        """Declare a vector, which by default has n_embd values."""
        return self.weights.vector(f"blk.{layer}.{name}.weight", size or self.n_embd)

    def norm(self, layer: int, name: str, size: int | None = None) -> RMSNorm:
        """Declare an RMS norm, which by default is over n_embd values."""
        return RMSNorm(self.vector(layer, name, size), self.epsilon)

    def projection(self, layer: int, n_inputs: Extent, n_experts: int = 0, /, **outputs: OutputRows) -> Projection:
        """Declare linear layers that share one input. Each keyword names a tensor and gives its output's width.

        If the file has a `.bias` or a `.scale` for a tensor, it is applied too.
        """
        return self.weights.projection(f"blk.{layer}.", n_inputs, outputs, n_experts)

    def transformer_block(
        self, layer: int, mixer: Mixer, ffn: FeedForwardNetwork, ffn_norm: str = "ffn_norm"
    ) -> TransformerBlock:
        """Declare the two norms of a pre-norm block. `ffn_norm` is the name of the second one's tensor."""
        return TransformerBlock(self.norm(layer, "attn_norm"), mixer, self.norm(layer, ffn_norm), ffn)

    # The runtime calls these to record a forward pass.

    def mix(self, step: Step, layer: int, x: Rows) -> Rows:
        return self.blocks[layer].mix(step, x)

    def finish(self, step: Step, layer: int, x: Rows, mixed: Rows, per_layer_input: Rows | None) -> None:
        self.blocks[layer].finish(step, x, mixed)

    def logits(self, step: Step, x: Rows, out: Rows, tokens: Sequence[range] | None = None) -> None:
        step.matmul(self.output_norm(x), self.output.only_rows(tokens), out)
        if self.final_logit_softcap:
            step.softcap(out, self.final_logit_softcap)
