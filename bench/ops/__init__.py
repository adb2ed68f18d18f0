"""syclama-test-ops compares every device operation with a float64 reference, like llama.cpp's test-backend-ops."""
