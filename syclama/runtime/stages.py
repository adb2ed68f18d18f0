"""Finds the device of each stage of a model.

The layers of one process run in stages, one for each device: first the CPU's, if it has a part, and then each card's.
The last stage has the output layer. Its `Network` and its `MemoryPlan` stand for the whole model, and list all stages
as `per_device`. So callers name only the last stage's device, and these functions find the others.
"""

from typing import TypeVar

from graphs.tuning import tuner_of
from sycl_backend import Device, DeviceFacts, default_backend
from syclama.layers.network import Network

DeviceOrNone = TypeVar("DeviceOrNone", Device, Device | None)


def device_of(stage: Network, last_device: DeviceOrNone) -> DeviceOrNone:
    """Return the device that runs `stage`. Cards that are only planned for have none."""
    if stage.weights.shard.is_host:
        return default_backend().host(stage.weights.facts)
    return stage.card or last_device


def latest_facts(stage: Network) -> DeviceFacts:
    """Return the facts of a stage other than the last. Those of a card include all that its tuner has found."""
    return tuner_of(stage.card).facts() if stage.card else stage.weights.facts
