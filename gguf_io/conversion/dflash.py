"""Converts DFlash and DFlash2 drafters to GGUF. They have no tokenizer, and take that of the model they draft for."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np

from gguf_io.conversion.converter import ModelConverter, TensorRule, copy_rule
from gguf_io.conversion.json_config import JsonConfig

_DEFAULT_BLOCK_SIZE = 16
_DFLASH2_KEYS = ("conv_kernel_size", "conv_group_size", "selector_rank", "selector_top_k")
# These map GGUF's keys to those of config.json, for the numbers that a drafter may leave out.
_OPTIONAL_NUMBERS = {
    "attention.value_scale": "attention_value_scale",
    "logit_scale": "output_multiplier",
    "final_logit_softcapping": "final_logit_softcapping",
    "embedding_scale": "input_embedding_scale",
}


class DFlash(ModelConverter):
    """A few Qwen 3 layers, and a projection of the target model's hidden states. The driver sets `target`."""

    architecture = "dflash"
    config_defaults: ClassVar[dict[str, Any]] = {"head_dim": 128}
    has_qk_norm = True
    target: ModelConverter

    @property
    def _settings(self) -> JsonConfig:
        """A key may be in the section `dflash_config`, or beside it."""
        return self.config.with_overrides(self.config.section("dflash_config").values)

    @property
    def _is_dflash2(self) -> bool:
        return "conv_kernel_size" in self._settings.values

    def normalize_name(self, name: str) -> str:
        return name if name.startswith("model.") else f"model.{name}"

    def _tapped_layers(self) -> list[int]:
        """Return the target's layers whose inputs are read. config.json names those whose outputs they are."""
        layers = self._settings.get("target_layer_ids", list, [])
        if not layers or not all(type(layer) is int and 0 <= layer < self.target.n_layers for layer in layers):
            raise self.config.error(f"target_layer_ids should name some of the model's {self.target.n_layers} layers")
        return [layer + 1 for layer in layers]

    def metadata(self) -> dict[str, Any]:
        if (self.hidden_size, self.n_vocab) != (self.target.hidden_size, self.target.n_vocab):
            raise self.config.error(f"this drafter is for another model than {self.target.config.path.parent}")
        if self.config.path.with_name("mask_embedding.pt").exists():
            raise self.config.error("drafters with a mask_embedding.pt cannot be converted")
        if not self.config.get("rope_is_neox_style", bool, True):
            raise self.config.error("drafters without rope_is_neox_style cannot be converted")
        mask_token = self._settings.get("mask_token_id", int, -1)
        if not 0 <= mask_token < self.n_vocab:
            raise self.config.error(f"mask_token_id should be one of the {self.n_vocab} tokens")
        return super().metadata() | {"tokenizer.ggml.mask_token_id": mask_token}

    def hyperparameters(self) -> dict[str, Any]:
        settings = self._settings
        keys = super().hyperparameters() | self._window_keys()
        keys["block_size"] = settings.positive_int("block_size", _DEFAULT_BLOCK_SIZE)
        keys["target_layers"] = np.array(self._tapped_layers(), np.int32)
        if self._is_dflash2:
            keys |= {key: settings.positive_int(key) for key in _DFLASH2_KEYS}
        if self.target.architecture.startswith("gemma"):  # Gemma scales the embeddings that the drafter shares.
            keys["embedding_scale"] = self.hidden_size**0.5
        for key, source in _OPTIONAL_NUMBERS.items():
            if settings.values.get(source):
                keys[key] = settings.positive_number(source, 1.0)
        is_causal = settings.get("is_causal", bool, settings.get("causal", bool, None))
        if is_causal is not None:
            keys["attention.causal"] = is_causal
        # llama.cpp wants M-RoPE in the drafter of a model that has it, and turns all its pairs with the time.
        if "rope.dimension_sections" in self.target.hyperparameters():
            keys["rope.dimension_sections"] = np.array([self.head_dim // 2, 0, 0, 0], np.int32)
        return keys

    def _window_keys(self) -> dict[str, Any]:
        settings = self._settings
        is_all_sliding = settings.get("use_swa", bool, False)
        window = settings.non_negative_int("swa_window_size") or settings.non_negative_int("sliding_window")
        if not window or not (is_all_sliding or settings.get("use_sliding_window", bool, False)):
            return {}
        pattern = [is_all_sliding or is_sliding for is_sliding in self.layers_of_type("sliding_attention", 1)]
        return {"attention.sliding_window": window, "attention.sliding_window_pattern": pattern}

    def tensors(self) -> Iterator[TensorRule]:
        embedding_shape = (self.n_vocab, self.hidden_size)
        if "model.embed_tokens.weight" in self.source_names:
            if self.config.get("has_embed_tokens", bool, True):
                yield copy_rule("token_embd.weight", "model.embed_tokens.weight", embedding_shape)
            else:
                self.ignored_sources += r"|model\.embed_tokens\.weight"
        for name, factors in self.rope().tensors.items():
            yield TensorRule(name, factors.shape, {}, factors.copy)
        fc_shape = (self.hidden_size, len(self._tapped_layers()) * self.hidden_size)
        yield copy_rule("fc.weight", "model.fc.weight", fc_shape)
        yield self.norm("enc.output_norm", "model.hidden_norm")
        yield from self.all_layers()
        yield self.norm("output_norm", self.output_norm_source)
        if "model.lm_head.weight" in self.source_names:
            yield copy_rule("output.weight", "model.lm_head.weight", embedding_shape)
        if self._is_dflash2:
            rank = self._settings.positive_int("selector_rank")
            source = "model.candidate_selector"
            yield copy_rule("selector_hidden.weight", f"{source}.hidden_projection.weight", (rank, self.hidden_size))
            for name in ("predecessor", "successor"):
                yield copy_rule(f"selector_{name}.weight", f"{source}.{name}_codebook", (self.n_vocab, rank))

    def layer_tensors(self, layer: int) -> Iterator[TensorRule]:
        yield from super().layer_tensors(layer)
        if not self._is_dflash2:
            return
        n_taps = self._settings.positive_int("conv_kernel_size")
        n_groups = self.hidden_size // self._settings.positive_int("conv_group_size")
        base_shape = (2, n_taps, self.hidden_size)
        projection_shape = (2 * n_taps * n_groups, self.hidden_size)
        for name, source in (("attn_conv", "attention_conv"), ("ffn_conv", "mlp_conv")):
            yield copy_rule(f"{name}_base", f"{source}.base_kernel", base_shape, type="f32")
            yield copy_rule(f"{name}_proj.weight", f"{source}.kernel_projection.weight", projection_shape)
