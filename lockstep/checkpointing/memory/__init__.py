"""Snapshots in shared memory, which outlives a job's processes."""
