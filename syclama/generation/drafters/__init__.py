"""The drafters for speculative decoding, one in each file. They implement `syclama.generation.drafter.Drafter`."""

from syclama.generation.drafters.block import DFlashDrafter
from syclama.generation.drafters.mtp import MtpDrafter
from syclama.generation.drafters.ngram import NgramDrafter
from syclama.generation.drafters.small_model import ModelDrafter, check_same_vocabulary

__all__ = ["DFlashDrafter", "ModelDrafter", "MtpDrafter", "NgramDrafter", "check_same_vocabulary"]
