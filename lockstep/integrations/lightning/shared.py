"""What the strategy is to both `Trainer` and `Fabric`."""

import contextlib
import datetime
from typing import Any, ClassVar

import torch
import torch.distributed as dist
from lightning import fabric, pytorch

from lockstep.config import load_config
from lockstep.config.statements import refines
from lockstep.errors import ConfigError, warn
from lockstep.integrations.bridge import Bridge
from lockstep.integrations.bridge.splitting import NO_PIPELINE
from lockstep.models.parameters import COMPUTE_TYPES
from lockstep.strategies.registry import create_strategy
from lockstep.transforms.precision import autocast

PRECISIONS = {"32-true": "no", "bf16-mixed": "bf16", "16-mixed": "fp16", "transformer-engine": "fp8"}
PRECISION_PLUGINS = (
    fabric.plugins.Precision,
    fabric.plugins.MixedPrecision,
    pytorch.plugins.Precision,
    pytorch.plugins.MixedPrecision,
    fabric.plugins.TransformerEnginePrecision,
    pytorch.plugins.TransformerEnginePrecision,
)
# Lightning's loop, or the script's, decides these.
NOT_OURS = {"global_batch_size": None, "gradient_accumulation_steps": 1}


class Connection:
    """The options until Lightning has started the ranks, and then the strategy."""

    _latest: ClassVar[Any] = None

    def __init__(self, spec: Any, options: dict[str, Any]) -> None:
        self._spec, self._options = spec, options
        self.config = config = load_config(spec, **options)
        for name, default in NOT_OURS.items():
            if getattr(config, name) != default:
                raise ConfigError(
                    f"Under Lightning the strategy can't have {name}. Set accumulate_grad_batches and the loader's "
                    'batch size, and leave it out ("auto" in a file).'
                )
        if config.pipeline_parallel_size > 1:
            raise ConfigError(NO_PIPELINE)
        transport = None if config.process_group_backend == "auto" else config.process_group_backend
        self.ddp_arguments: Any = {
            "process_group_backend": transport,
            "timeout": datetime.timedelta(seconds=config.timeout),
        }
        self.precision, self.tensor_size = config.mixed_precision, config.tensor_parallel_size
        self._bridge: Bridge | None = None

    def __getstate__(self) -> dict[str, Any]:
        """A copy starts a strategy of its own."""
        return vars(self) | {"_bridge": None}

    @property
    def lightning_precision(self) -> str:
        """What Lightning and the user's own code compute in."""
        return next(
            name for name, ours in PRECISIONS.items() if ours == self.precision.replace("fp8", "bf16")
        )

    def take_precision(self, plugin: Any) -> None:
        precision = plugin.precision
        if precision not in PRECISIONS:
            raise ConfigError(
                f"With fp32 master weights there is no precision={precision!r}. Use one of {list(PRECISIONS)}."
            )
        if type(plugin) not in PRECISION_PLUGINS:
            raise ConfigError(
                f"Lockstep casts and scales by itself, and would ignore the plugin {type(plugin).__name__}. Set "
                "precision= in its place."
            )
        if PRECISIONS[precision] == "fp8":
            if plugin.weights_dtype == torch.float16:
                raise ConfigError("fp8 computes everything else in bf16. Use precision='transformer-engine'.")
            warn("Transformer Engine and its recipe are not used: fp8 has torchao's row-wise recipe.")
        if PRECISIONS[precision] != "no" and not refines(
            "mixed_precision", self.precision, PRECISIONS[precision]
        ):
            if self.precision not in ("no", PRECISIONS[precision]):
                raise ConfigError(
                    f"precision={precision!r} contradicts the strategy's {self.precision!r}. Set only one."
                )
            self.precision = PRECISIONS[precision]

    @property
    def is_running(self) -> bool:
        return self._bridge is not None and not self._bridge.loop.is_over

    def start(self, device: torch.device) -> None:
        """It adopts the process group that Lightning has made."""
        if Connection._latest not in (None, self._bridge) and not Connection._latest.loop.is_over:
            # A rank may still be using the sharded model of an earlier Trainer alone.
            Connection._latest.requests.sync()
        if not self.is_running:
            options = self._options | {"mixed_precision": self.precision, "device": str(device)}
            self._bridge = Bridge(create_strategy(self._spec, **options))
        Connection._latest = self._bridge

    @property
    def bridge(self) -> Bridge:
        if self._bridge is None:
            raise ConfigError(
                "The ranks have not started yet. Call fabric.launch(), or one of the Trainer's methods."
            )
        return self._bridge

    def sync(self) -> None:
        if self.is_running:
            self.bridge.requests.sync()

    def group_for(self, group: Any) -> Any:
        """The process group in place of the world's, in which a shared batch would count several times."""
        if self.tensor_size > 1 and self.is_running and group in (None, dist.group.WORLD):
            return self.bridge.strategy.data_parallel_group()
        return group

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        return autocast(self.bridge.strategy.device, COMPUTE_TYPES[self.precision])


def _after_sync(name: str) -> Any:
    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        self.connection.sync()
        return getattr(super(SyncsFirst, self), name)(*args, **kwargs)

    return call


def _over_data_ranks(name: str) -> Any:
    def call(self: Any, tensor: Any, group: Any = None, *args: Any, **kwargs: Any) -> Any:
        return _after_sync(name)(self, tensor, self.connection.group_for(group), *args, **kwargs)

    return call


class SyncsFirst:
    """Before one of Lightning's own collectives, a rank that had fewer batches may have to serve another's request.

    Batches are sharded over the data-parallel ranks, and values are gathered and reduced over those.
    """

    connection: Connection

    all_gather = _over_data_ranks("all_gather")
    all_reduce = _over_data_ranks("all_reduce")
    broadcast = _after_sync("broadcast")
    reduce = _over_data_ranks("reduce")

    @property
    def distributed_sampler_kwargs(self) -> dict[str, Any]:
        world = super().distributed_sampler_kwargs  # type: ignore[misc]
        return {key: world[key] // self.connection.tensor_size for key in ("num_replicas", "rank")}

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        if self.connection.tensor_size == 1:
            return super().reduce_boolean_decision(decision, all)  # type: ignore[misc]
        # Lightning would compare a sum over the data-parallel ranks with the world size.
        self.connection.sync()
        votes = self.connection.bridge.strategy.allgather_object(bool(decision))
        return False not in votes if all else True in votes

    def barrier(self, *args: Any, **kwargs: Any) -> None:
        self.connection.sync()


def refuse_arguments(call: str, /, *args: Any, **kwargs: Any) -> None:
    if given := [
        *args,
        *(name for name, value in kwargs.items() if value is not None and value is not False),
    ]:
        raise ConfigError(f"Under Lockstep, {call} can't take {given}. Leave that out.")


def backward(
    bridge: Bridge, loss: torch.Tensor, *args: Any, retain_graph: bool = False, **others: Any
) -> None:
    refuse_arguments("backward", *args, **others)
    bridge.backward(loss, retain_graph=bool(retain_graph))
