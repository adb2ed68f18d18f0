"""A LoRA adapter that `peft` saved, with its rows and columns in the order that its model's GGUF file has them."""

import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from gguf_io.conversion.checkpoint import StoredTensor, list_tensors
from gguf_io.conversion.converter import ModelConverter, TensorRule
from gguf_io.conversion.json_config import JsonConfig
from gguf_io.errors import FileError

CONFIG = "adapter_config.json"
_PAIR = re.compile(r"(.*)\.lora_[AB]\.weight")


class Adapter:
    def __init__(self, folder: Path) -> None:
        self._folder, self.config = folder, JsonConfig.load(folder / CONFIG)
        if self.config.get("peft_type", str, "").upper() != "LORA":
            raise self.config.fault("only LoRA adapters convert")
        for key in ("use_dora", "fan_in_fan_out", "alora_invocation_tokens", "target_parameters", "layer_replication"):
            if self.config.values.get(key):
                raise self.config.fault(f"adapters with {key} cannot be converted; merge it into its model")
        self._alpha = self.config.positive_number("lora_alpha", 8.0)

    def metadata(self, converter: ModelConverter) -> dict[str, Any]:
        kind = {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": self._alpha}
        return {"general.architecture": converter.architecture} | kind

    def _correction(self, module: str, rank: int) -> float:
        """GGUF has one alpha for all tensors, and always divides it by the rank."""
        patterns = self.config.section("alpha_pattern")
        try:
            own = next((key for key in patterns.values if re.fullmatch(rf"(.*\.)?({key})", module)), "")
        except re.error as error:
            raise self.config.fault(f"alpha_pattern is not valid: {error}") from None
        stabilized = rank**0.5 if self.config.get("use_rslora", bool, False) else 1
        return patterns.positive_number(own, self._alpha) / self._alpha * stabilized

    def match(self, converter: ModelConverter) -> Iterator[tuple[TensorRule, list[StoredTensor]]]:
        tensors = {converter.renamed(name): tensor for name, tensor in list_tensors(self._folder, adapter=True).items()}
        unused = {name: tensor for name, tensor in tensors.items() if ".base_layer." not in name}
        converter.source_names = {f"{pair[1]}.weight" for pair in map(_PAIR.fullmatch, tensors) if pair}
        for rule in converter.tensors():
            is_stack = len(rule.sources) > 1
            if (
                not rule.sources
                or not all(s in converter.source_names for s in rule.sources)
                or len(rule.shape) != 2 + is_stack
            ):
                continue
            rows, columns = next(iter(rule.sources.values()))
            names = [
                [f"{source.removesuffix('.weight')}.lora_{side}.weight" for source in rule.sources] for side in "AB"
            ]
            rank = tensors[names[0][0]].shape[0] if names[0][0] in tensors else 0
            for own, shape in zip(names, ((rank, columns), (rows, rank)), strict=True):
                if wrong := [name for name in own if name not in tensors or tensors[name].shape != shape]:
                    raise FileError(f"{self._folder}: {wrong[0]} is missing, or does not suit the base model")
                unused = {name: tensor for name, tensor in unused.items() if name not in own}
            module = tensors[names[0][0]].name.removeprefix("base_model.model.").removesuffix(".lora_A.weight")
            *stack, n_rows, n_columns = rule.shape
            for side, own, shape, factor in (
                ("a", names[0], (rank, n_columns), 1.0),
                ("b", names[1], (n_rows, rank), self._correction(module, rank)),
            ):
                make = partial(_reordered, rule, side == "b", factor)
                yield TensorRule(f"{rule.name}.lora_{side}", (*stack, *shape), {}, make), [tensors[n] for n in own]
        for tensor in unused.values():
            raise FileError(f"{tensor.path}: {tensor.name} cannot be part of a GGUF adapter; merge it into its model")
        if not converter.source_names:
            raise FileError(f"{self._folder}: the adapter has no tensors for the language model")


def _reordered(rule: TensorRule, has_rows: bool, factor: float, *factors: np.ndarray) -> np.ndarray:
    """The rule shows where it puts each row or column, when it is given their numbers."""
    if factors[1:]:
        return np.stack(factors).astype(np.float32) * factor
    (shape,) = rule.sources.values()
    numbers = np.arange(shape[not has_rows], dtype=np.int32)
    moved = rule.make(np.broadcast_to(numbers[:, None] if has_rows else numbers, shape))
    return (factors[0][moved[:, 0]] if has_rows else factors[0][:, moved[0]]).astype(np.float32) * factor
