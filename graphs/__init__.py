"""The operations that run on a device: attention, the KV cache, matmul, MoE routing, recurrent layers, norms and RoPE.

An operation is a Python function that adds kernel launches to a `CommandGraph`, and runs nothing itself. Its OpenCL C
source lies beside it, in a .cl file. `tuning` checks and times the kernels that can do the same job.
"""
