"""Converts SmolLM3 to GGUF's `smollm3` architecture."""

from typing import Any, ClassVar

from gguf_io.conversion.llama import Llama

# Every fourth layer has no RoPE. GGUF has no key for this, so a checkpoint with another pattern cannot be converted.
_NO_ROPE_EVERY = 4


class SmolLM3(Llama):
    """SmolLM3 has Llama's tensors and keys. Every fourth layer has no RoPE."""

    architecture = "smollm3"
    config_defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }

    def hyperparameters(self) -> dict[str, Any]:
        self.reject_option("use_sliding_window")
        # `transformers` masks a "sliding_attention" layer by its window even without use_sliding_window.
        # With a period of 1, a config.json without `layer_types` has full attention in every layer.
        if any(self.layers_of_type("sliding_attention", period=1)):
            raise self.config.error("models with sliding_attention in layer_types cannot be converted")
        self._check_layers_without_rope()
        return super().hyperparameters()

    def _check_layers_without_rope(self) -> None:
        needed = self._rope_flags(_NO_ROPE_EVERY)
        # Despite its name, this list has a 1 for each layer with RoPE. It overrides the interval.
        key = "no_rope_layers"
        found = self.config.get(key, list, None)
        if found is None:
            key = "no_rope_layer_interval"
            found = self._rope_flags(self.config.positive_int(key, _NO_ROPE_EVERY))
        if found[: self.n_layers] != needed:
            raise self.config.error(
                f"{key} is {self.config.values[key]}, and the smollm3 architecture needs RoPE in all layers "
                "but every fourth"
            )

    def _rope_flags(self, interval: int) -> list[bool]:
        """Return for each layer whether it has RoPE, if the last of every `interval` has none."""
        return [(layer + 1) % interval != 0 for layer in range(self.n_layers)]
