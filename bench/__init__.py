"""Programs that measure syclama and check a device.

`speed` is syclama-bench, `ops` is syclama-test-ops, and `budget` is that command's budget mode. The modules beside
them are small benchmarks that run with `python -m`.
"""
