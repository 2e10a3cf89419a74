"""What the bridges share: a strategy that another library's loop drives, with PyTorch's own calls."""

from lockstep.integrations.bridge.core import Bridge

__all__ = ["Bridge"]
