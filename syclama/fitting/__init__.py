"""Fits a model to a card that cannot hold all of it, as `--fit` does in llama.cpp.

steps.py lists what may leave the card, in order. chooser.py finds how far down that list a model must go, and with
which batch size. report.py puts the outcome into words and flags.
"""

from syclama.fitting.chooser import Fit, Together, alone, choose
from syclama.fitting.report import flags_of, shortage_of

__all__ = ["Fit", "Together", "alone", "choose", "flags_of", "shortage_of"]
