"""Converts a LoRA adapter that `peft` saved to GGUF.

For a weight of shape [rows, columns], an adapter holds A [rank, columns] and B [rows, rank], and adds a multiple of
B @ A. Where the base model's conversion reorders a weight's rows or columns, those of B or A are reordered alike.
That conversion is a list of rules, each of which builds one GGUF tensor from tensors of the checkpoint, its "sources".
"""

import re
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gguf_io.conversion.checkpoint import PEFT_PREFIX, SourceTensor, list_tensors
from gguf_io.conversion.converter import ModelConverter, Shape, TensorRule
from gguf_io.conversion.json_config import JsonConfig
from gguf_io.conversion.tensors import MatchedRule
from gguf_io.errors import FileError

ADAPTER_CONFIG = "adapter_config.json"
_LORA_TENSOR = re.compile(r"(?P<module>.*)\.lora_[AB]\.weight")
_UNSUPPORTED_OPTIONS = (
    "use_dora",
    "fan_in_fan_out",
    "alora_invocation_tokens",
    "target_parameters",
    "layer_replication",
)
_ROWS = 0
_COLUMNS = 1


class Adapter:
    """A LoRA adapter in a folder. The `converter` that its methods take is that of the base model."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.config = JsonConfig.load(folder / ADAPTER_CONFIG)
        if self.config.get("peft_type", str, "").upper() != "LORA":
            raise self.config.error("only LoRA adapters convert")
        for key in _UNSUPPORTED_OPTIONS:
            if self.config.values.get(key):
                raise self.config.error(f"adapters with {key} cannot be converted; merge it into its model")
        self._alpha = self.config.positive_number("lora_alpha", 8.0)

    def metadata(self, converter: ModelConverter) -> dict[str, Any]:
        return {
            "general.architecture": converter.architecture,
            "general.type": "adapter",
            "adapter.type": "lora",
            "adapter.lora.alpha": self._alpha,
        }

    def match_rules(self, converter: ModelConverter) -> list[MatchedRule]:
        """Return a `lora_a` and a `lora_b` tensor for each weight of the base model that the adapter changes."""
        listed = list_tensors([self._folder / "adapter_model.safetensors"])
        tensors = {converter.normalize_name(name): tensor for name, tensor in listed.items()}
        adapted_weights = {f"{match['module']}.weight" for match in map(_LORA_TENSOR.fullmatch, tensors) if match}
        converter.source_names = adapted_weights

        matched: list[MatchedRule] = []
        for rule in converter.tensors():
            if _is_matrix(rule) and adapted_weights.issuperset(rule.sources):
                matched += self._match_pair(rule, tensors)

        used = {source for _, sources in matched for source in sources}
        for name, tensor in tensors.items():
            # `peft` may save a copy of a base weight too, under "base_layer".
            if tensor not in used and ".base_layer." not in name:
                raise FileError(
                    f"{tensor.path}: {tensor.name} cannot be part of a GGUF adapter; merge it into its model"
                )
        if not adapted_weights:
            raise FileError(f"{self._folder}: the adapter has no tensors for the language model")
        return matched

    def _match_pair(self, rule: TensorRule, tensors: dict[str, SourceTensor]) -> list[MatchedRule]:
        """Return A and B for one weight of the base model. If the weight is a stack of experts, so are they."""
        modules = [source.removesuffix(".weight") for source in rule.sources]
        a_names = [f"{module}.lora_A.weight" for module in modules]
        b_names = [f"{module}.lora_B.weight" for module in modules]
        rank = tensors[a_names[0]].shape[0] if a_names[0] in tensors else 0
        n_source_rows, n_source_columns = next(iter(rule.sources.values()))
        a_sources = [self._require(tensors, name, (rank, n_source_columns)) for name in a_names]
        b_sources = [self._require(tensors, name, (n_source_rows, rank)) for name in b_names]

        peft_module = a_sources[0].name.removeprefix(PEFT_PREFIX).removesuffix(".lora_A.weight")
        build_a = partial(_build_lora_matrix, rule, _COLUMNS, 1.0)
        build_b = partial(_build_lora_matrix, rule, _ROWS, self._scale_correction(peft_module, rank))
        *n_experts, n_rows, n_columns = rule.shape
        return [
            MatchedRule(TensorRule(f"{rule.name}.lora_a", (*n_experts, rank, n_columns), {}, build_a), a_sources),
            MatchedRule(TensorRule(f"{rule.name}.lora_b", (*n_experts, n_rows, rank), {}, build_b), b_sources),
        ]

    def _require(self, tensors: dict[str, SourceTensor], name: str, shape: Shape) -> SourceTensor:
        if name not in tensors or tensors[name].shape != shape:
            raise FileError(f"{self._folder}: {name} is missing, or does not suit the base model")
        return tensors[name]

    def _scale_correction(self, module: str, rank: int) -> float:
        """Return the factor for B that gives a module the scale that it has in `peft`.

        GGUF has one alpha for all tensors, and always divides it by the rank. `peft` allows an alpha for each module,
        and with `use_rslora` divides by the rank's square root.
        """
        alphas = self.config.section("alpha_pattern")
        try:
            pattern = next((key for key in alphas.values if re.fullmatch(rf"(.*\.)?({key})", module)), "")
        except re.error as error:
            raise self.config.error(f"alpha_pattern is not valid: {error}") from None
        correction = alphas.positive_number(pattern, self._alpha) / self._alpha
        if self.config.get("use_rslora", bool, False):
            correction *= rank**0.5
        return correction


def _is_matrix(rule: TensorRule) -> bool:
    """Return whether a rule makes a matrix from one source, or stacks a matrix from each expert."""
    if len(rule.sources) > 1:
        return len(rule.shape) == 3
    return len(rule.sources) == 1 and len(rule.shape) == 2


def _build_lora_matrix(base_rule: TensorRule, axis: int, scale: float, *matrices: np.ndarray) -> np.ndarray:
    """Stack the experts' matrices, or reorder a single one along `axis` as `base_rule` reorders the base weight."""
    if len(matrices) > 1:
        return np.stack(matrices).astype(np.float32) * scale
    return matrices[0].take(_source_order(base_rule, axis), axis).astype(np.float32) * scale


def _source_order(rule: TensorRule, axis: int) -> np.ndarray:
    """Return the source's index of each row or column that a rule outputs, by running the rule on the indices."""
    (shape,) = rule.sources.values()
    indices = np.arange(shape[axis], dtype=np.int32)
    if axis == _ROWS:
        return rule.build(np.broadcast_to(indices[:, None], shape))[:, 0]
    return rule.build(np.broadcast_to(indices, shape))[0]
