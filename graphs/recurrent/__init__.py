"""Recurrent layers: the gated delta rule and Mamba-2's scan, and the checkpoints that let a state be rolled back."""

from graphs.recurrent.checkpoints import Checkpoints, StateUpdate
from graphs.recurrent.delta import DeltaShape, DeltaWeights, StatePool, delta_rule

__all__ = ["Checkpoints", "DeltaShape", "DeltaWeights", "StatePool", "StateUpdate", "delta_rule"]
