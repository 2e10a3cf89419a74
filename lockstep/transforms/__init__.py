"""Changes to how a model computes, the same on every backend."""
