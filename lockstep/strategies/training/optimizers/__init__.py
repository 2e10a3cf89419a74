"""What `prepare` does to an optimizer on every backend."""
