"""What runs a model: the memory plan of a context, its cache, and forward passes over batches."""
