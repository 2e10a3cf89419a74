"""Which optimizers can work on flat shards of parameters, and which wrap others."""

import inspect

from torch.optim import Optimizer

from lockstep.errors import ConfigError

KNOWN = {
    *(f"torch.{name}" for name in ["ASGD", "Adadelta", "Adagrad", "Adam", "AdamW", "Adamax", "NAdam"]),
    *(f"torch.{name}" for name in ["RAdam", "RMSprop", "Rprop", "SGD"]),
    *(f"deepspeed.{name}" for name in ["DeepSpeedCPUAdam", "FusedAdam"]),
}


def class_label(optimizer: Optimizer) -> str:
    return f"{type(optimizer).__module__.partition('.')[0]}.{type(optimizer).__name__}"


def require_no_closure(optimizer: Optimizer) -> None:
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    if closure is not None and closure.default is inspect.Parameter.empty:
        raise ConfigError(
            f"{type(optimizer).__name__} evaluates the loss again inside its step, which an update over "
            "several micro-batches and ranks can't offer. Use an optimizer whose step needs no closure."
        )


def is_elementwise(optimizer: Optimizer) -> bool:
    """Only these exact classes count. A subclass may do anything."""
    return class_label(optimizer) in KNOWN


def wrapped_optimizers(optimizer: Optimizer) -> list[Optimizer]:
    """`optimizer` and those that it steps, as Lookahead does, outermost first."""
    inner = [
        value for value in vars(optimizer).values() if isinstance(value, Optimizer) and value is not optimizer
    ]
    return list(dict.fromkeys([optimizer, *(each for value in inner for each in wrapped_optimizers(value))]))
