"""Prepared models and optimizers, `backward` and `step`: the same code on every backend."""
