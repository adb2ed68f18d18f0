"""What runs a model: its weights, the memory of a context, and forward passes over batches."""
