"""A cache, on the card, of the routed experts that live in host memory. It serves decode and other small batches."""
