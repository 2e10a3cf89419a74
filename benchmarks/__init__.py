"""Benchmarks of Lockstep beside its peers. Run them from the root of the repository."""
