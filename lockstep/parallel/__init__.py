"""Kinds of model parallelism. Each takes a model and the mesh, and knows no backend."""
