"""What the bridges share: a strategy that another library's loop drives, with PyTorch's own calls."""

from lockstep.integrations.loop.script import Script

__all__ = ["Script"]
