"""PyTorch's private names, other than FSDP's."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

from lockstep.internals.transport_errors import waiting_in_reducer
from lockstep.patches import do_nothing, patched

# Just below AccumulateGrad's own priority.
URGENT = 2**63

# ATen's number for `reduction="mean"`.
MEAN_REDUCTION = 1

# What `Module.to`, `cuda` and `half` call.
CONVERSION_METHOD = "_apply"

# What calling a module runs: its hooks and `forward`.
CALL_METHOD = "_call_impl"

# Scripts call it on DDP's wrapper, to use activation checkpointing.
STATIC_GRAPH_METHOD = "_set_static_graph"

# Where `torch.compile(block)` and `checkpoint_wrapper(block)` keep the block.
WRAPPER_ATTRIBUTES = frozenset({"_orig_mod", "_checkpoint_wrapped_module"})

# Sets what `torch.compile` runs on each new frame of this thread, or None, and returns what was set.
swap_compiler = torch._C._dynamo.eval_frame.set_eval_frame

# The operator behind `Tensor.to`.
TO_COPY = torch.ops.aten._to_copy

# The attribute in which a view has its base.
VIEW_BASE = "_base"

# Where the state dict of a `SequentialLR` or `ChainedScheduler` has those of its members.
INNER_SCHEDULERS = "_schedulers"

# The function that a pickle calls for the memory of each tensor.
STORAGE_LOADER = ("torch.storage", "_load_from_bytes")

NO_TORCH_FUNCTION: Any = torch._C._disabled_torch_function_impl

# What an assignment to `data` asks of both tensors.
ASSIGNMENT_CHECK = torch.ops.aten._has_compatible_shallow_copy_type.default

RunningNorm = nn.modules.batchnorm._NormBase


def plain_name(name: str) -> str:
    """A state-dict key as it would be with no wrapper around any block."""
    return ".".join(word for word in name.split(".") if word and word not in WRAPPER_ATTRIBUTES)


def plain_prefix(path: str) -> str:
    """What the plain keys of the module at `path` begin with."""
    return f"{plain_name(path)}.".removeprefix(".")


def put_parameter(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    """Unlike `setattr`, this takes a tensor that is no `Parameter`."""
    module._parameters[name] = tensor  # type: ignore[assignment]


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_modules(module: nn.Module) -> dict[str, Any]:
    return module._modules


def trained_places(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """The table and the name of each parameter in `module` that needs a gradient, for putting another in its place."""
    return [
        (table, name)
        for table in map(own_parameters, module.modules())
        for name, weight in table.items()
        if weight is not None and weight.requires_grad
    ]


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    return {name: buffer for name, buffer in module._buffers.items() if buffer is not None}


def put_buffer(module: nn.Module, name: str, tensor: torch.Tensor) -> None:
    module._buffers[name] = tensor


def is_persistent(module: nn.Module, buffer_name: str) -> bool:
    return buffer_name not in module._non_persistent_buffers_set


def version(tensor: torch.Tensor) -> int:
    """A count of the in-place changes to a tensor."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    with outside_subclasses():
        try:
            return [tensor._version for tensor in tensors]
        except RuntimeError:
            return list(map(version, tensors))


def as_subclass(kind: type, values: torch.Tensor, requires_grad: bool) -> torch.Tensor:
    """Of the class `kind`, whose constructor may want more arguments."""
    return torch.Tensor._make_subclass(kind, values, requires_grad)


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """What a view is a view of. Any other tensor is its own base."""
    return tensor if tensor._base is None else tensor._base


def untie_from_base(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory, but no view to autograd, which drops a view's hooks when it is changed in place."""
    if tensor.requires_grad and tensor._is_view():
        return torch.ops.aten._unsafe_view(tensor, tensor.shape)
    return tensor


def run_as_soon_as_ready(tensor: torch.Tensor) -> None:
    """Autograd runs older nodes last, so an old cast would hold back its gradient until the very end."""
    if tensor.grad_fn is not None:
        tensor.grad_fn._set_sequence_nr(URGENT)  # type: ignore[attr-defined]


def backward_pass_id() -> int:
    """-1 outside one. Reentrant checkpointing runs a pass of its own within the caller's."""
    return torch._C._current_graph_task_id()


def keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph`."""
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_in_backward_pass() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_backward_pass(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_be_differentiated() -> bool:
    """Also inside an `autograd.Function`, as in reentrant checkpointing, which turns off both kinds of gradient."""
    return torch.is_grad_enabled() or not (
        torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def next_node_number() -> int:
    """Autograd numbers its nodes in the order in which this thread makes them."""
    return torch._C._autograd._get_sequence_nr()


def node_number(node: Any) -> int:
    return node._sequence_nr()


def running_node_number() -> int:
    return torch._C._current_autograd_node()._sequence_nr()


class MeanNll(NamedTuple):
    divisor: torch.Tensor
    has_class_weights: bool
    ignore_index: int
    labels: int


def mean_nll_of(node: Any) -> MeanNll | None:
    """For the node of a mean `nll_loss`, which is also the top of a `cross_entropy` with class indices."""
    if not type(node).__name__.startswith("NllLoss") or node._saved_reduction != MEAN_REDUCTION:
        return None
    # The binding hands the signed number out as an unsigned one.
    ignore_index = (node._saved_ignore_index + 2**63) % 2**64 - 2**63
    has_weights = node._saved_weight is not None
    return MeanNll(node._saved_total_weight.detach(), has_weights, ignore_index, node._saved_target.numel())


def is_compiled_scalar(node: Any, output: int) -> bool:
    return type(node).__name__ == "CompiledFunctionBackward" and not node._input_metadata[output].shape


def compile_with_inductor(module: torch.fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    """The default backend of `torch.compile`."""
    return torch._dynamo.lookup_backend("inductor")(module, inputs)


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Fails later, without making the host wait now."""
    torch._assert_async(condition, message)


def storage_id(tensor: torch.Tensor) -> int | None:
    """Equal for views of one another, also while their memory is freed."""
    is_plain = tensor.layout == torch.strided and torch._C._has_storage(tensor)
    return tensor.untyped_storage()._cdata if is_plain else None


def move_storage(typed: Any, device: torch.device) -> Any:
    """What `torch.load` makes of a pickled storage, on `device`. Its public methods warn that it is deprecated."""
    typed._untyped_storage = typed._untyped_storage.to(device=device)
    return typed


class ModuleProxy:
    """Stands for `module` wherever Lockstep takes a model."""

    module: Any


def uncompiled(module: Any) -> Any:
    """What `torch.compile(module)` or a proxy was given. Anything else is returned as it is."""
    if issubclass(type(module), ModuleProxy):
        return uncompiled(module.module)
    return uncompiled(module._orig_mod) if type(module).__name__ == "OptimizedModule" else module


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def scale_all(tensors: list[torch.Tensor], factor: float | torch.Tensor) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def lerp_all(tensors: list[torch.Tensor], ends: list[torch.Tensor], weight: float) -> None:
    torch._foreach_lerp_(tensors, ends, weight)


def copy_all(tensors: list[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    torch._foreach_copy_(tensors, list(sources))


def zero_all(tensors: list[torch.Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(tensors)


def count_as_stepped(optimizer: torch.optim.Optimizer) -> None:
    """Spare a scheduler its warning about the order of calls, after a skipped update."""
    optimizer._opt_called = True  # type: ignore[attr-defined]


def fix_bucket_order(ddp: Any) -> None:
    """Bucket DDP's parameters in their given order, for good. Collective.

    DDP would reorder them after its first update. That changes the order of sums, and the first update
    after a resume would differ in its last bits.
    """
    ddp.reducer._push_all_rebuilt_params()
    with waiting_in_reducer():
        ddp.reducer._rebuild_buckets()


def wrapper_like(kind: Any, layout: torch.Tensor, device: torch.device) -> Any:
    """A tensor of the subclass `kind` that has no memory."""
    return torch.Tensor._make_wrapper_subclass(
        kind, layout.shape, layout.stride(), layout.storage_offset(), dtype=layout.dtype, device=device
    )


def is_view_operation(operation: Any) -> bool:
    return operation.is_view


def first_argument_is_written(operation: Any) -> bool:
    alias = operation._schema.arguments[0].alias_info
    return alias is not None and alias.is_write


def outside_subclasses() -> Any:
    """A context in which `__torch_function__` is not called again."""
    return torch._C.DisableTorchFunctionSubclass()


def outside_torch_functions() -> Any:
    """Like `outside_subclasses`, and no `TorchFunctionMode` is called either."""
    return torch._C.DisableTorchFunction()


def tensor_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    """The live table of what `register_hook` was given."""
    return tensor._backward_hooks or {}


def copy_tensor_hooks(source: torch.Tensor, target: torch.Tensor) -> None:
    if target is not source and target.requires_grad:
        for hook in tensor_hooks(source).values():
            target.register_hook(hook)


@contextlib.contextmanager
def pinning_with(pin: Callable[..., torch.Tensor]) -> Iterator[None]:
    """Inside, `Tensor.pin_memory` is `pin`."""
    is_inherited = "pin_memory" not in vars(torch.Tensor)
    try:
        with patched(torch.Tensor, "pin_memory", pin):
            yield
    finally:
        if is_inherited:
            del torch.Tensor.pin_memory


def may_hold_buffers(module: nn.Module) -> bool:
    """Also true for a buffer that is still None."""
    return bool(module._buffers)


def new_subgroup(ranks: Sequence[int], name: str, **options: Any) -> Any:
    """A process group that only its members create. `name` must be new in the job's store.

    PyTorch would name it by the count of live groups, and a later strategy would read this one's stale keys.
    """
    with patched(torch.distributed.distributed_c10d, "_process_group_name", lambda *_, **__: name):
        return torch.distributed.new_group(list(ranks), use_local_synchronization=True, **options)


def abort_nccl(groups: list[Any]) -> None:
    """Drop these groups' collectives. They stay registered, since DeepSpeed asks for its rank as it goes."""
    backend = groups[0]._get_backend(torch.device("cuda")) if groups else None
    # Unless NCCL gets them as one call, the aborts of several groups can wait for each other.
    getattr(backend, "_group_start", do_nothing)()
    for group in groups:
        group.abort()
    getattr(backend, "_group_end", do_nothing)()


def drop_process_group(group: Any) -> None:
    """Like `destroy_process_group`, which under NCCL would wait for the other ranks."""
    torch.distributed.distributed_c10d._abort_process_group(group)


def is_compiled(module: nn.Module) -> bool:
    """By `torch.compile(module)` or `module.compile()`."""
    return uncompiled(module) is not module or module._compiled_call_impl is not None


# PyTorch 2.13 renamed both, and warns of the old names.
all_gather_flat = getattr(torch.distributed, "all_gather_single", torch.distributed.all_gather_into_tensor)
reduce_scatter_flat = getattr(
    torch.distributed, "reduce_scatter_single", torch.distributed.reduce_scatter_tensor
)


def is_hook_table(attribute: str) -> bool:
    """Whether a module or an optimizer keeps hooks under this name."""
    return attribute.startswith("_") and "hooks" in attribute.split("_")
