"""syclama-bench measures prefill and decode speeds, with llama-bench's flags and output formats."""
