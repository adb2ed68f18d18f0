"""`syclama-test-ops budget` estimates what the main GPU kernels cost, by counting instructions in their assembly.

It needs Intel's compiler but no card. docs/kernels.md explains the figures.
"""
