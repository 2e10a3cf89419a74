"""Counting the collectives that really reach a process group, those from C++ too."""

import collections

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class Traffic(TorchDispatchMode):
    """`calls` gets each collective's name and the bytes of its largest argument."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.bytes_by_device = collections.Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.namespace == "c10d":
            sizes = [sum(t.nbytes for t in tree_leaves(arg) if isinstance(t, torch.Tensor)) for arg in args]
            self.calls.append((function.__name__.partition(".")[0].strip("_"), max(sizes)))
            for tensor in tree_leaves(args):
                if isinstance(tensor, torch.Tensor):
                    self.bytes_by_device[tensor.device.type] += tensor.nbytes
        return function(*args, **(kwargs or {}))
