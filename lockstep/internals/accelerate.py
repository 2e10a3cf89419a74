"""Accelerate's private names.

Accelerate keeps its state in process-wide singletons and environment variables, and falls back to another
backend where these don't suit it. Here it gets a state of its own for one call, which describes one process group.
"""

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import DeepSpeedPlugin, DistributedType

from lockstep.environment import changed_environment
from lockstep.internals.shared_patches import SharedPatches
from lockstep.patches import Patches

SINGLETONS = (PartialState, AcceleratorState, GradientState)

_patches, _barrier_patches = SharedPatches(), SharedPatches()
_barriers: list[Callable[[], None]] = []


def _without_launch_settings() -> dict[str, str | None]:
    return dict.fromkeys(
        name for name in os.environ if name.startswith(("ACCELERATE_", "FSDP_", "PARALLELISM_"))
    )


def _clear_state() -> None:
    for singleton in SINGLETONS:
        singleton._shared_state.clear()


def _save_state(patches: Patches) -> None:
    for singleton in SINGLETONS:
        patches.on_undo(singleton._shared_state.update, dict(singleton._shared_state))
    patches.on_undo(_clear_state)


def borrow_state() -> Callable[[], None]:
    """Call it before `describing`. Returns the function that puts Accelerate's earlier state back."""
    return _patches.acquire(lambda: _save_state(_patches))


def wait_for_everyone_with(barrier: Callable[[], None]) -> Callable[[], None]:
    """Accelerate's barriers, as in `accelerate.utils`, become the newest such one. Returns what undoes that."""

    def patch() -> None:
        _barrier_patches.on_undo(setattr, PartialState, "wait_for_everyone", PartialState.wait_for_everyone)
        PartialState.wait_for_everyone = lambda state: _barriers[-1]()

    def undo() -> None:
        _barriers.remove(barrier)
        release()

    release = _barrier_patches.acquire(patch)
    _barriers.append(barrier)
    return undo


@contextlib.contextmanager
def describing(comm: Any, mixed_precision: str) -> Iterator[None]:
    """An `Accelerator` that is built inside takes these ranks for a DDP job. The state stays, for other code."""
    _clear_state()
    kind = DistributedType.MULTI_CPU if comm.device.type == "cpu" else DistributedType.MULTI_GPU
    PartialState._shared_state.update(
        _cpu=comm.device.type == "cpu",
        backend=dist.get_backend() if comm.size > 1 else None,
        debug=False,
        device=comm.device,
        distributed_type=kind if comm.size > 1 else DistributedType.NO,
        # This keeps it from destroying the process group.
        fork_launched=True,
        local_process_index=comm.local_rank,
        num_processes=comm.size,
        process_index=comm.rank,
    )
    with changed_environment(_without_launch_settings()):
        yield
    AcceleratorState._shared_state["_mixed_precision"] = mixed_precision


@contextlib.contextmanager
def as_ranks(rank: int, size: int) -> Iterator[None]:
    """Accelerate's state has this rank and world size inside, where its collectives would therefore fail."""
    states = [PartialState._shared_state, AcceleratorState._shared_state]
    before = {key: states[0][key] for key in ("process_index", "num_processes")}
    try:
        for state in states:
            state.update(process_index=rank, num_processes=size)
        yield
    finally:
        for state in states:
            state.update(before)


class Lists:
    """What an `Accelerator` has prepared or registered."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator

    NAMES = {  # noqa: RUF012
        "models": "_models",
        "optimizers": "_optimizers",
        "schedulers": "_schedulers",
        "loaders": "_dataloaders",
        "custom": "_custom_objects",
        "save_hooks": "_save_model_state_pre_hook",
        "load_hooks": "_load_model_state_pre_hook",
    }

    def __getattr__(self, name: str) -> Any:
        return (
            getattr(vars(self)["_accelerator"], self.NAMES[name])
            if name in self.NAMES
            else object.__getattribute__(self, name)
        )


@contextlib.contextmanager
def _own_state(
    group: Any, device: torch.device, kind: DistributedType, **variables: str | None
) -> Iterator[None]:
    with Patches() as patches:
        _save_state(patches)
        _clear_state()
        PartialState._shared_state.update(
            _cpu=False,
            backend=group and dist.get_backend(group),
            debug=False,
            device=device,
            distributed_type=kind,
            fork_launched=False,
            local_process_index=device.index or 0,
            num_processes=group.size() if group else 1,
            process_index=group.rank() if group else 0,
        )
        with changed_environment(_without_launch_settings() | variables):
            yield


def as_main_process() -> contextlib.AbstractContextManager[None]:
    """For trackers, which would otherwise have Accelerate set up a state and a process group to ask for the rank."""
    return _own_state(None, torch.device("cpu"), DistributedType.NO)


class _DdpArguments:
    """In place of `DistributedDataParallelKwargs`, which has no field for a process group."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._arguments = arguments

    def to_kwargs(self) -> dict[str, Any]:
        return self._arguments

    def register_comm_hook(self, model: torch.nn.Module) -> None:
        pass


def wrap_in_ddp(module: torch.nn.Module, group: Any, device: torch.device, **arguments: Any) -> Any:
    # Only as MULTI_CPU does it wrap a job of one rank. DDP takes its device from the parameters all the same.
    with _own_state(group, device, DistributedType.MULTI_CPU):
        accelerator = Accelerator(device_placement=False)
        accelerator.ddp_handler = _DdpArguments({"process_group": group, **arguments})
        return accelerator.prepare_model(module)


class _QuietPlugin(DeepSpeedPlugin):
    def set_deepspeed_weakref(self) -> None:
        """transformers would read it, and shard every model that is built afterwards."""


def wrap_in_deepspeed(
    module: torch.nn.Module,
    optimizer: torch.optim.Optimizer,
    config: dict[str, Any],
    group: Any,
    device: torch.device,
) -> Any:
    kind = DistributedType.MULTI_CPU if device.type == "cpu" else DistributedType.MULTI_GPU
    with _own_state(group, device, kind, ACCELERATE_USE_DEEPSPEED="true"):
        plugin = _QuietPlugin(hf_ds_config=config, zero3_init_flag=False)
        return Accelerator(deepspeed_plugin=plugin, device_placement=False).prepare(module, optimizer)[0]
