"""Finds the quantization in a GGUF file's name, and ranks how near it is to the default, Q4_K_M."""

import re

from gguf_io.parts import model_stem

# This matches labels such as Q4_K_M, IQ2_XXS, BF16, MXFP4_MOE and Unsloth's UD-Q4_K_XL.
_LABEL = re.compile(
    r"(?<![a-z0-9])(?:UD-)?"
    r"(?:[IT]?Q\d(?:_(?:\d|K[A-Z]{0,2}|X{0,2}[SML]|NL|P|R\d+))*|B?F16|F32|FP?8[_-]E4M3(?:FN)?|(?:MX|NV)?FP\d+(?:_MOE)?)"
    r"(?![a-z0-9])",
    re.IGNORECASE,
)
# Publishers name their own mixes after a K-quant, as in Q4_K_XL.
_K_QUANT_MIX = re.compile(r"(Q\d_K)_[A-Z]+")
_SYNONYMS = {"FP16": "F16", "FP32": "F32", "MXFP4_MOE": "MXFP4"}
_F8_SPELLINGS = re.compile(r"FP8|FP?8.E4M3(FN)?")

_OTHER = "other"
# The order follows the ratio of bits per weight to Q4_K_M's. A label that is not listed may be a type that we cannot
# run, so it goes before only the 1-bit types, which lose too much.
_NEAREST_FIRST = (
    *("Q4_K_M", "Q4_K", "Q4_K_S", "Q4_1", "IQ4_NL", "Q4_0", "IQ4_XS", "MXFP4", "NVFP4"),
    *("Q5_K_S", "Q5_0", "Q5_K_M", "Q5_K", "Q5_1", "Q3_K_L", "Q3_K_M", "Q3_K", "Q6_K"),
    *("IQ3_M", "Q3_K_S", "IQ3_S", "IQ3_XS", "IQ3_XXS", "Q8_0", "Q8_K", "F8_E4M3"),
    *("Q2_K", "Q2_K_S", "IQ2_M", "IQ2_S", "IQ2_XS", "IQ2_XXS", "Q2_0", "TQ2_0", "TQ1_0"),
    *("F16", "BF16", "F32", _OTHER, "IQ1_M", "IQ1_S", "Q1_0"),
)
DEFAULT = _NEAREST_FIRST[0]


def label_of(name: str) -> str:
    """Return the last quantization in a file's path, as it is spelled there, or an empty string."""
    labels = _LABEL.findall(model_stem(name))
    return labels[-1] if labels else ""


def type_of(name: str) -> str:
    """Return the label in upper case, without the prefix of Unsloth's mixes."""
    label = label_of(name).upper().removeprefix("UD-")
    return "F8_E4M3" if _F8_SPELLINGS.fullmatch(label) else _SYNONYMS.get(label, label)


def distance_from_default(name: str) -> int:
    """Return a file's place in the order of preference, where the default is 0."""
    quantization = type_of(name)
    if quantization not in _NEAREST_FIRST and (mix := _K_QUANT_MIX.fullmatch(quantization)):
        quantization = mix[1]
    return _NEAREST_FIRST.index(quantization if quantization in _NEAREST_FIRST else _OTHER)
