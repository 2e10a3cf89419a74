"""DeepSpeed's private names, and the parts of its ZeRO optimizers that are not meant for callers.

Lockstep never calls the engine's `backward` or `step`: they weight, clip and step in their own way. It
uses ZeRO's partitioning and all-gather, and ZeRO-3's bucketed reduction, which lie below them.
"""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from lockstep.environment import changed_environment
from lockstep.errors import ConfigError
from lockstep.internals.shared_patches import SharedPatches
from lockstep.internals.torch import all_gather_flat, reduce_scatter_flat
from lockstep.patches import Patches, do_nothing, patched
from lockstep.transfers import copy_flat, empty_on_host, pin, pin_together, upload

_patches = SharedPatches()


def load(device: torch.device) -> None:
    """Import DeepSpeed, which chooses one kind of device for the life of the process."""
    with changed_environment({"DS_ACCELERATOR": device.type}):
        import deepspeed

        chosen = deepspeed.get_accelerator().device_name()
    if chosen != device.type:
        raise ConfigError(
            f"DeepSpeed was already set up for {chosen!r} devices in this process, and the strategy runs on "
            f"{device.type!r}. Set DS_ACCELERATOR={device.type} before anything imports deepspeed."
        )


def attach(device: torch.device, group: Any) -> Callable[[], None]:
    """Set DeepSpeed up for one strategy. Returns the function that undoes it, once the engines are destroyed."""
    load(device)
    import deepspeed
    from deepspeed.comm import comm
    from deepspeed.utils import groups

    def apply() -> None:
        # `building` overwrites it.
        _patches.set(groups, "_WORLD_GROUP", groups._WORLD_GROUP)
        if device.type == "cuda":
            # ZeRO pins some of its buffers only at their first use.
            accelerator = deepspeed.get_accelerator()
            _patches.set(accelerator, "_torch_pin_memory", pin)
            _patches.set(accelerator, "_torch_empty_pinned", _empty_pinned)

    release = _patches.acquire(apply)

    def detach() -> None:
        if groups._WORLD_GROUP is group:
            groups._WORLD_GROUP = None
            # Over a default group that the caller owns, the caller's own engines may use this backend too.
            if group is dist.group.WORLD:
                comm.cdb = None
        release()

    return detach


def _empty_pinned(like: torch.Tensor, shape: Any) -> torch.Tensor:
    return empty_on_host(shape, like.dtype, pinned=True)


@contextlib.contextmanager
def _without_shared_memory_op() -> Iterator[None]:
    """It would compile an all-reduce that knows nothing of timeouts, after trying a compiler on all its ops."""
    import deepspeed

    names = vars(deepspeed.ops)
    probed = names.pop("__compatible_ops__", None)
    names["__compatible_ops__"] = {}
    try:
        yield
    finally:
        del names["__compatible_ops__"]
        if probed is not None:
            names["__compatible_ops__"] = probed


def _offloading_in_own_type() -> contextlib.AbstractContextManager[None]:
    """ZeRO-3 would convert offloaded parameters to the engine's type, which is always fp32 here."""
    from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3 as Stage3

    allocate = Stage3._create_param_groups_fp16_flat_cpu_memory

    def allocate_in_own_type(optimizer: Any) -> None:
        with patched(optimizer, "dtype", optimizer._partition_dtypes()[0]):
            allocate(optimizer)

    return patched(Stage3, "_create_param_groups_fp16_flat_cpu_memory", allocate_in_own_type)


@contextlib.contextmanager
def building(group: Any, device: torch.device, local_size: int) -> Iterator[None]:
    """DeepSpeed reads its place from the environment, and its process group from globals."""
    import deepspeed
    from deepspeed.utils import groups, logger

    place = {
        # It takes this for the index of the device.
        "LOCAL_RANK": str(device.index or 0),
        "OMPI_COMM_WORLD_LOCAL_RANK": None,
        "LOCAL_SIZE": str(local_size),
        "RANK": str(dist.get_rank()),
        "WORLD_SIZE": str(dist.get_world_size()),
    }
    level = logger.level
    # Its barriers would span all pipeline stages, which need not all build an engine.
    own_barrier = patched(deepspeed.comm, "barrier", functools.partial(deepspeed.comm.barrier, group=group))
    with changed_environment(place), _without_shared_memory_op(), _offloading_in_own_type(), own_barrier:
        # Its warnings are about the placeholder optimizer.
        logger.setLevel(logging.ERROR)
        try:
            deepspeed.init_distributed(dist.get_backend(), auto_mpi_discovery=False, verbose=False)
            groups._WORLD_GROUP = group
            _use_torchs_collectives()
            yield
        finally:
            logger.setLevel(level)


def _use_torchs_collectives() -> None:
    """ZeRO calls these two with an input and an output that overlap.

    Over gloo, DeepSpeed would stage GPU tensors on the host and copy both back, the unreduced input last.
    Gloo stages them correctly by itself. DeepSpeed also uses names that PyTorch has deprecated.
    """
    from deepspeed.comm import comm

    backend = comm.cdb

    def all_gather(output_tensor: torch.Tensor, input_tensor: torch.Tensor, **options: Any) -> Any:
        return all_gather_flat(output_tensor, input_tensor, **options)

    def reduce_scatter(
        output_tensor: torch.Tensor, input_tensor: torch.Tensor, op: Any, **options: Any
    ) -> Any:
        return reduce_scatter_flat(output_tensor, input_tensor, backend._reduce_op(op), **options)

    _patches.set(backend, "all_gather_into_tensor", all_gather)
    _patches.set(backend, "reduce_scatter_tensor", reduce_scatter)


@contextlib.contextmanager
def _waiting_on_the_gpu(stream: Any) -> Iterator[None]:
    """Where DeepSpeed would stall the host until `stream` is done, only the current stream waits for it."""
    from deepspeed import get_accelerator

    with Patches() as patches:
        if stream is not None:
            for owner in (stream, get_accelerator()):
                patches.replace(owner, "synchronize", lambda: torch.cuda.current_stream().wait_stream(stream))
        yield


def destroy_engine(engine: Any) -> None:
    """Also after the caller's `destroy_process_group`: DeepSpeed asks for its rank, if only to log."""
    import deepspeed

    with patched(deepspeed.comm, "get_rank", lambda group=None: engine.global_rank):
        engine.destroy()


def _take_over(optimizer: Any) -> None:
    for hook in optimizer._grad_acc_hooks:
        hook.remove()
    # At a boundary it would copy and fill in gradients for a step of its own.
    optimizer.set_gradient_accumulation_boundary(False)


class FlatPartition:
    """ZeRO-1 and ZeRO-2: all parameters lie in one flat buffer, of which this rank owns one partition."""

    def __init__(self, engine: Any) -> None:
        self._optimizer = optimizer = engine.optimizer
        _take_over(optimizer)
        rank = dist.get_rank(optimizer.real_dp_process_group[0])
        self._weights = optimizer.bit16_groups_flat[0]
        own = optimizer.parallel_partitioned_bit16_groups[0][rank]
        self._own = own.data
        self.start: int = own.storage_offset() - self._weights.storage_offset()
        master = optimizer.single_partition_of_fp32_groups[0]
        self.is_master_live = master.dtype == own.dtype and not optimizer.cpu_offload
        # DeepSpeed keeps these for a reduction and a step of its own.
        self.unused: list[torch.Tensor] = (
            [optimizer.temp_grad_buffer_for_gpu_offload] if optimizer.cpu_offload else []
        )
        if self.is_master_live:
            self.unused.append(master.data)
            master.data = own.data
        self.master: torch.Tensor = master.data
        # Under offload, memory for the partition's gradient beside it.
        self.host_gradient: torch.Tensor | None = master.grad if optimizer.cpu_offload else None

    def offset_of(self, parameter: torch.Tensor) -> int:
        return int(parameter.storage_offset() - self._weights.storage_offset())

    def addresses_of(self, parameters: list[torch.Tensor]) -> list[int]:
        """From that of the flat buffer, which changes when the model has been offloaded."""
        start = self._weights.data_ptr()
        return [parameter.data_ptr() - start for parameter in parameters]

    def publish(self) -> None:
        from deepspeed import comm

        if not self.is_master_live:
            copy_flat(self._own, self.master)
        if len(self._own) < len(self._weights):
            comm.all_gather_into_tensor(
                self._weights.data, self._own, self._optimizer.real_dp_process_group[0]
            )


def partition_parameters(holder: nn.Module, config: dict[str, Any], group: Any) -> None:
    """ZeRO-3: leave each parameter with this rank's shard, in the type that it has."""
    import deepspeed

    deepspeed.zero.Init(module=holder, config_dict_or_path=config, data_parallel_group=group)


def shard_of(parameter: Any) -> torch.Tensor:
    """With padding, so that it is equally long on all ranks."""
    return parameter.ds_tensor.data


def pin_shards_together(parameters: list[Any]) -> None:
    """For frozen parameters, whose offloaded shards DeepSpeed pins one by one."""
    shards = [parameter.ds_tensor for parameter in parameters if parameter.ds_tensor.is_pinned()]
    for shard, pinned in zip(shards, pin_together([shard.data for shard in shards]), strict=True):
        shard.data = pinned


def start_gather(parameters: list[Any]) -> Callable[[], None]:
    """Returns a function, after whose call each parameter's data is all-gathered for the current stream."""
    from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

    # DeepSpeed would upload offloaded shards one by one, and wait for each.
    shards = [shard_of(parameter) for parameter in parameters]
    for parameter, uploaded in zip(parameters, upload(shards, parameters[0].device), strict=True):
        parameter.ds_tensor.data = uploaded
    try:
        handle = parameters[0].all_gather_coalesced(parameters)
    finally:
        for parameter, shard in zip(parameters, shards, strict=True):
            parameter.ds_tensor.data = shard
    if dist.get_world_size(parameters[0].ds_process_group) > 1:
        return handle.wait
    # On one rank the data is unsharded already, and the handle would only stall the host.
    for parameter in parameters:
        parameter.ds_status = ZeroParamStatus.AVAILABLE
    return do_nothing


def free(parameters: list[Any]) -> None:
    from deepspeed.runtime.zero.partition_parameters import free_param

    for parameter in parameters:
        free_param(parameter)


class PiecewisePartition:
    """ZeRO-3: this rank owns one shard of each parameter."""

    def __init__(self, engine: Any) -> None:
        self._optimizer = optimizer = engine.optimizer
        _take_over(optimizer)
        self._gradients = optimizer._DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition
        for flat in optimizer.fp32_partitioned_groups_flat:
            flat.grad = None

    def master_of(self, parameter: Any) -> torch.Tensor:
        group, offset, length = self._optimizer.grad_position[self._optimizer.get_param_id(parameter)]
        return self._optimizer.fp32_partitioned_groups_flat[group].data.narrow(0, offset, length)

    def reduce(self, parameter: Any) -> None:
        """Put a parameter's gradient into the bucket. A missing one counts as zero."""
        gradient, data = parameter.grad, parameter.data
        if gradient is None:
            gradient = data.new_zeros(parameter.ds_shape)
        # PyTorch only takes a gradient of the data's shape, and the data may have been freed.
        parameter.data = gradient
        parameter.grad = gradient.contiguous()
        parameter.data = data
        if parameter.grad.is_cuda:
            # DeepSpeed forgets this where a parameter is too small to have an element on this rank.
            parameter.grad.record_stream(self._optimizer.reduce_and_partition_stream)
        self._optimizer.reduce_ready_partitions_and_remove_grads(parameter)

    def finish_reduction(self) -> None:
        with _waiting_on_the_gpu(self._optimizer.reduce_and_partition_stream):
            self._optimizer.independent_gradient_partition_epilogue()

    def gradient_of(self, parameter: Any) -> torch.Tensor | None:
        is_written = parameter.ds_id in self._optimizer._offload_boundary_param_ids
        return self._gradients[parameter.ds_id] if is_written else None

    def gradient_shards(self) -> list[torch.Tensor]:
        return list(self._gradients.values())

    def buckets(self) -> list[torch.Tensor]:
        """They are empty between passes."""
        return [each.buffer for each in self._optimizer.ipg_buckets.values() if each.buffer is not None]

    def clear_gradients(self) -> None:
        self._optimizer.zero_grad()
        for bucket in self._optimizer.ipg_buckets.values():
            bucket.params.clear()
            bucket.elements = 0

    def publish(self) -> None:
        flats = self._optimizer.fp16_partitioned_groups_flat, self._optimizer.fp32_partitioned_groups_flat
        for shards, masters in zip(*flats, strict=True):
            if shards is not masters:
                copy_flat(shards.data, masters.data)
