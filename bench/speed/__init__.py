"""syclama-bench: prompt and generation speeds, with llama-bench's flags and formats."""
