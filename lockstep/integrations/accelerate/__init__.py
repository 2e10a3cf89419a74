"""Accelerate's `Accelerator` on Lockstep's backends and checkpoints: change the import, and keep the script."""

from lockstep.integrations.accelerate.accelerator import Accelerator

__all__ = ["Accelerator"]
