"""A conformance suite for any `DistributedStrategy`. It needs no test framework.

>>> check_strategy("ddp", nprocs=2, checks=["collectives"], device="cpu")
['collectives']
"""

from lockstep.testing.expectations import ConformanceError
from lockstep.testing.suite import CHECKS, check_strategy, run_checks

__all__ = ["CHECKS", "ConformanceError", "check_strategy", "run_checks"]
