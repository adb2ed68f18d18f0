"""A cache, on the card, of the routed experts that live in host memory. It serves decode and other small batches.

    cache.py    Divides a layer's work between the card and the CPU.
    job.py      Is the CPU's share of that work.
    pool.py     Holds the experts of layers that share a layout, and copies them in.
    slots.py    Decides which expert lies where.
    sizing.py   Says how large the cache is by default.

docs/expert-cache.md has the replay that the design rests on.
"""
