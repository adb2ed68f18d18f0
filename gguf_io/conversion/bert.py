"""Converts BERT to GGUF, either as an embedding model or with a classifier, as a reranker."""

import re
from collections.abc import Iterator
from typing import Any

from gguf_io.conversion.converter import ModelConverter, Shape, TensorRule, copy_rule

_POOLING_TYPE_RANK = 4


class Bert(ModelConverter):
    """BERT is an encoder with learned positions, and with a bias in every linear layer and norm."""

    architecture = "bert"
    activations = ("gelu",)
    ignored_sources = r"embeddings\.(position|token_type)_ids|pooler\..*|cls\..*"

    @property
    def _n_positions(self) -> int:
        return self.config.positive_int("max_position_embeddings", 512)

    @property
    def _n_token_types(self) -> int:
        return self.config.positive_int("type_vocab_size", 2)

    def normalize_name(self, name: str) -> str:
        name = re.sub(r"^encoder\.layer\.", "model.layers.", name.removeprefix("bert."))
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")

    def hyperparameters(self) -> dict[str, Any]:
        self.reject_option("is_decoder")
        if self.config.get("position_embedding_type", str, "absolute") != "absolute":
            raise self.config.error("only models with absolute positions convert")
        return {
            "context_length": self._n_positions,
            "block_count": self.n_layers,
            "embedding_length": self.hidden_size,
            "feed_forward_length": self.config.positive_int("intermediate_size"),
            "attention.head_count": self.n_heads,
            "attention.layer_norm_epsilon": self.config.positive_number("layer_norm_eps", 1e-12),
            "attention.causal": False,
        }

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {"tokenizer.ggml.token_type_count": self._n_token_types}

    def tensors(self) -> Iterator[TensorRule]:
        size = self.hidden_size
        yield copy_rule("token_embd.weight", "embeddings.word_embeddings.weight", (self.n_vocab, size))
        yield copy_rule(
            "position_embd.weight", "embeddings.position_embeddings.weight", (self._n_positions, size), type="f32"
        )
        yield copy_rule(
            "token_types.weight", "embeddings.token_type_embeddings.weight", (self._n_token_types, size), type="f32"
        )
        yield from _weight_and_bias("token_embd_norm", "embeddings.LayerNorm", (size,))
        yield from self.all_layers()

    def layer_tensors(self, layer: int) -> Iterator[TensorRule]:
        size = self.hidden_size
        ffn_size = self.config.positive_int("intermediate_size")
        yield from _weight_and_bias("attn_q", "attention.self.query", (size, size))
        yield from _weight_and_bias("attn_k", "attention.self.key", (size, size))
        yield from _weight_and_bias("attn_v", "attention.self.value", (size, size))
        yield from _weight_and_bias("attn_output", "attention.output.dense", (size, size))
        yield from _weight_and_bias("attn_output_norm", "attention.output.LayerNorm", (size,))
        yield from _weight_and_bias("ffn_up", "intermediate.dense", (ffn_size, size))
        yield from _weight_and_bias("ffn_down", "output.dense", (size, ffn_size))
        yield from _weight_and_bias("layer_output_norm", "output.LayerNorm", (size,))


class BertClassifier(Bert):
    """A reranker is BERT with a classifier that gives one score."""

    def hyperparameters(self) -> dict[str, Any]:
        if len(self.config.get("id2label", dict, {})) != 1:
            raise self.config.error("only classifiers with one label convert, as rerankers")
        return super().hyperparameters() | {"pooling_type": _POOLING_TYPE_RANK}

    def tensors(self) -> Iterator[TensorRule]:
        yield from super().tensors()
        yield from _weight_and_bias("cls", "pooler.dense", (self.hidden_size, self.hidden_size))
        yield from _weight_and_bias("cls.output", "classifier", (1, self.hidden_size))


def _weight_and_bias(name: str, source: str, shape: Shape) -> Iterator[TensorRule]:
    yield copy_rule(f"{name}.weight", f"{source}.weight", shape)
    yield copy_rule(f"{name}.bias", f"{source}.bias", shape[:1])
