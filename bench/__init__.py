"""The two measuring programs, syclama-bench and syclama-test-ops, and the peers that they compare with."""
