"""Every use of a dependency's private names, and every change to its modules and classes.

A change lasts for one call, or until `shutdown`. `tests/internals/test_internals.py` lists each private name, and
fails when one moves or is used elsewhere.
"""
