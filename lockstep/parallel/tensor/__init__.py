"""Tensor parallelism: ranks that share a batch each hold a slice of every large matrix."""
