"""Runs one model on several devices, with one process, or rank, for each device.

Rank 0 is the leader. It runs the user's command, and sends each operation on its model to the other ranks, the
followers, which repeat it on their shard. These commands travel over a plain connection to each follower. An idle
follower sleeps on it, and it shows at once when a rank has died. Activations go through oneCCL.

`launch` starts the ranks, `group` is the leader's side, `follower` is the other side, and `wire` is their protocol.
"""
