"""Operations on the device: attention and its planner, the KV cache, matmul, norms and RoPE."""
