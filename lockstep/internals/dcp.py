"""The private names by which PyTorch's state dicts differ from a module's own parameters and buffers."""

from torch import nn

# Where `torch.compile(block)` and `checkpoint_wrapper(block)` keep the block.
WRAPPER_ATTRIBUTES = frozenset({"_orig_mod", "_checkpoint_wrapped_module"})


def writes_own_state_dict(module: nn.Module) -> bool:
    return type(module)._save_to_state_dict is not nn.Module._save_to_state_dict
