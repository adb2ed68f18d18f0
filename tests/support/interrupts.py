"""Simulating Ctrl-C at a chosen moment, and checking that it leaked no pages or sequences."""

import itertools
import sys


def interrupted_at(moment, action):
    """Run `action` with Ctrl-C at its `moment`-th chance. Return False if it ended before that.

    Python looks for signals when a function starts and when a built-in one returns, so those are the chances.
    """
    chances = itertools.count()
    was_pressed = False

    def press(frame, event, _):
        nonlocal was_pressed
        if event in ("call", "c_return") and frame.f_code.co_filename != __file__ and next(chances) == moment:
            was_pressed = True
            raise KeyboardInterrupt

    sys.setprofile(press)
    try:
        action()
    except KeyboardInterrupt:
        pass
    finally:
        sys.setprofile(None)
    return was_pressed


def assert_pool_is_empty(executor):
    """Check that every page of the KV cache is free, and that no layer knows any sequence."""
    assert executor.cache.store.count_pages().free == executor.cache.n_pages
    for state in executor.cache.store.states:
        owner = state.table if hasattr(state, "table") else state.checkpoints
        assert not owner.sequences


def assert_no_leaks(llm):
    """Check that no request is left, and that the cache holds only the sequences that the prefix cache lists."""
    loop = llm._engine.loop
    assert not loop.busy
    prefixes = llm._engine.cache.prefixes
    for seq_id in list(prefixes.on_device):
        prefixes.drop(seq_id)
    assert_pool_is_empty(llm._engine.executor)
