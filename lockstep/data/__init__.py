"""Loaders, accumulation windows and metrics that count every sample once."""
