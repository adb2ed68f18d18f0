"""Programs that measure syclama and check a device.

`speed` is syclama-bench, and `ops` is syclama-test-ops. `budget` is that command's mode which counts the instructions
of GPU kernels. The modules beside them are small benchmarks that run with `python -m`.
"""
