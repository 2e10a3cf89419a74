"""Every use of a dependency's private names, in one module for each dependency.

`tests/internals/test_internals.py` fails by name when one of them moves.
"""
