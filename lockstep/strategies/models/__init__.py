"""What `prepare` does to a model on every backend."""
