"""Tiny models, plain PyTorch references and rank helpers that the tests share."""
