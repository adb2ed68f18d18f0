"""The cache's policy, its default size, and the replay that compares it with whole layers. None needs a device."""

import numpy as np

from bench.expert_cache import Machine, replay
from bench.speed import synthetic
from sycl_backend.generations import CARDS
from syclama.placement import Placement
from syclama.runtime.expert_cache import sizing
from syclama.runtime.expert_cache.slots import MISSING, ExpertSlots


def use(slots, layer, experts, has_arrived=lambda: True):
    found = slots.look_up(layer, experts)
    slots.admit(layer, experts, lambda expert, slot, number: has_arrived)
    return found


def test_the_least_recently_used_expert_of_any_layer_leaves():
    slots = ExpertSlots(2)
    for layer, expert in [(0, 5), (1, 5), (0, 5), (0, 7)]:
        use(slots, layer, [expert])
    assert slots.look_up(0, [5, 7]) == [0, 1]
    assert slots.look_up(1, [5]) == [MISSING]


def test_neither_an_expert_in_use_nor_one_on_its_way_loses_its_slot():
    slots = ExpertSlots(1)
    arrivals = []
    assert use(slots, 0, [3], lambda: bool(arrivals)) == [MISSING]
    assert use(slots, 0, [4]) == use(slots, 0, [3]) == [MISSING]
    arrivals.append(3)
    for _ in range(2):
        assert use(slots, 0, [4, 3]) == [MISSING, 0]


def test_the_default_size_is_what_is_left_where_that_pays():
    network = Placement(cpu_moe_layers=2).shard_for(synthetic.describe("qwen3-30b-a3b:q4_k_m:3"), CARDS["b580"])
    on_host = sizing.host_bytes(network)
    assert on_host >> 20 == network.host.weights.nbytes >> 20
    assert sizing.wanted_bytes(network) == on_host // 4
    assert sizing.default_mib(network, 200 << 20) == 200
    assert sizing.default_mib(network, 8 << 30) == on_host >> 20
    assert sizing.default_mib(network, on_host // 10) == 0  # It would not hold the experts of two tokens.


def test_a_replay_gains_only_if_routing_repeats():
    scattered = np.random.default_rng(0).random((200, 4, 64)).argsort()[:, :, :4]
    repeating = np.broadcast_to(scattered[0], scattered.shape)
    whole_layer = replay(scattered, 3, 0, Machine())
    assert replay(repeating, 4, 64, Machine()).layer_us < whole_layer.layer_us
    outcome = replay(scattered, 4, 64, Machine())
    assert outcome.layer_us > whole_layer.layer_us
    assert 0.2 < outcome.hit_rate < 0.27  # The cache holds a quarter of the experts.
