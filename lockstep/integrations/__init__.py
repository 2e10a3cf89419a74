"""Adapters for Ray Train and Ludwig. Each imports its framework only when it is used."""
