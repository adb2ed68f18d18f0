"""One process a device. Rank 0 runs the command, and has the others repeat what it does to its engines.

Those orders go over a connection to each, on which an idle rank sleeps and which shows at once when a rank has died.
Activations go through oneCCL.
"""
