"""syclama-test-ops: every device operation against float64, like llama.cpp's test-backend-ops."""
