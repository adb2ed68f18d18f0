"""BERT, bare for embeddings or with a classifier that reranks."""

import re
from collections.abc import Iterator
from typing import Any

from gguf_io.conversion.converter import ModelConverter, TensorRule, copied

_RANK = 4  # as a `pooling_type`


class Bert(ModelConverter):
    architecture = "bert"
    activation = ("hidden_act", "gelu")
    ignored = r"embeddings\.(position|token_type)_ids|pooler\..*|cls\..*"

    def renamed(self, name: str) -> str:
        name = re.sub(r"^encoder\.layer\.", "model.layers.", name.removeprefix("bert."))
        return name.replace("LayerNorm.gamma", "LayerNorm.weight").replace("LayerNorm.beta", "LayerNorm.bias")

    def hyperparameters(self) -> dict[str, Any]:
        self.refuse("is_decoder")
        if self.config.get("position_embedding_type", str, "absolute") != "absolute":
            raise self.config.fault("only models with absolute positions convert")
        return {
            "context_length": self.config.size("max_position_embeddings", 512),
            "block_count": self.n_layers,
            "embedding_length": self.width,
            "feed_forward_length": self.config.size("intermediate_size"),
            "attention.head_count": self.n_heads,
            "attention.layer_norm_epsilon": self.config.positive_number("layer_norm_eps", 1e-12),
            "attention.causal": False,
        }

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {"tokenizer.ggml.token_type_count": self.config.size("type_vocab_size", 2)}

    def _with_bias(self, name: str, source: str, *shape: int) -> Iterator[TensorRule]:
        yield copied(f"{name}.weight", f"{source}.weight", shape)
        yield copied(f"{name}.bias", f"{source}.bias", shape[:1])

    def tensors(self) -> Iterator[TensorRule]:
        yield copied("token_embd.weight", "embeddings.word_embeddings.weight", (self.n_vocab, self.width))
        for name, source, rows in (
            ("position_embd", "position", self.config.size("max_position_embeddings", 512)),
            ("token_types", "token_type", self.config.size("type_vocab_size", 2)),
        ):
            yield copied(f"{name}.weight", f"embeddings.{source}_embeddings.weight", (rows, self.width), type="f32")
        yield from self._with_bias("token_embd_norm", "embeddings.LayerNorm", self.width)
        yield from self.blocks()

    def block(self, index: int) -> Iterator[TensorRule]:
        width, inner = self.width, self.config.size("intermediate_size")
        for source in ("query", "key", "value"):
            yield from self._with_bias(f"attn_{source[0]}", f"attention.self.{source}", width, width)
        yield from self._with_bias("attn_output", "attention.output.dense", width, width)
        yield from self._with_bias("attn_output_norm", "attention.output.LayerNorm", width)
        yield from self._with_bias("ffn_up", "intermediate.dense", inner, width)
        yield from self._with_bias("ffn_down", "output.dense", width, inner)
        yield from self._with_bias("layer_output_norm", "output.LayerNorm", width)


class BertClassifier(Bert):
    def hyperparameters(self) -> dict[str, Any]:
        if len(self.config.get("id2label", dict, {})) != 1:
            raise self.config.fault("only classifiers with one label convert, as rerankers")
        return super().hyperparameters() | {"pooling_type": _RANK}

    def tensors(self) -> Iterator[TensorRule]:
        yield from super().tensors()
        yield from self._with_bias("cls", "pooler.dense", self.width, self.width)
        yield from self._with_bias("cls.output", "classifier", 1, self.width)
