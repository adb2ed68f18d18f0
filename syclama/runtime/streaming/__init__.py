"""Streaming in prefill. A large batch sends the weights in host memory to the card, and multiplies them there.

buffers.py      Plans the card's buffers for those weights, and adds the copies to a graph.
crossing.py     Finds the smallest batch for which that is faster than the CPU.
host_mixers.py  Hands attention and recurrent steps of the CPU's layers back to the CPU, which has their caches.
pinning.py      Chooses the weights that the host keeps in pinned memory.
policy.py       Reads the flags, and tells each card what it streams.
"""
