"""FSDP2's private names."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.distributed._composable_state import _module_state_mapping
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState
from torch.distributed.fsdp._fully_shard._fsdp_param import ShardedState

from lockstep.internals.tensor_data import set_raw_data
from lockstep.patches import Patches, do_nothing, patched


def local_tensor(sharded: Any) -> torch.Tensor:
    """This rank's rows of a DTensor: the live memory, with no autograd in between."""
    return sharded._local_tensor.detach()


class IntegersStayFrozen(torch.overrides.TorchFunctionMode):
    """PyTorch 2.11 makes each shard require a gradient before it freezes it, which fails for quantized weights."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.requires_grad_ and not (args[0].is_floating_point() or args[0].is_complex()):
            return args[0]
        return func(*args, **kwargs or {})


class ParamGroup:
    """The parameters that FSDP all-gathers and reduce-scatters together."""

    def __init__(self, group: Any) -> None:
        self._group = group
        self._copy_in: Callable[..., None] | None = None

    def start_gather(self, *, is_prefetched: bool) -> None:
        with self._in_pass(is_prefetched):
            self._group.unshard()

    def finish_gather(self, *, is_prefetched: bool) -> None:
        with self._in_pass(is_prefetched):
            self._group.wait_for_unshard()

    def _in_pass(self, is_prefetched: bool) -> Any:
        """Both states use the all-gather streams. The forward one overlaps the next block's with no prefetch."""
        return self._group.use_training_state(
            TrainingState.PRE_BACKWARD if is_prefetched else TrainingState.FORWARD
        )

    def reshard(self) -> None:
        self._group._to_sharded()

    def unshard_into(self, parameters: Mapping[int, nn.Parameter]) -> None:
        """Use these, by the id of each sharded parameter, as the unsharded ones, and never put others in the model."""
        size = self._group._all_gather_process_group.size()
        for member in self._group.fsdp_params:
            if not hasattr(member, "_unsharded_param"):
                dtype = member.param_dtype or member.orig_dtype
                member.init_all_gather_outputs(
                    [member._sharded_param_data.numel()], [dtype], size, self._group.device
                )
                member.init_unsharded_param()
                member.free_unsharded_param()
            _unshard_into(member, parameters[id(member.sharded_param)])

    def divert_reduced_gradients(
        self, take: Callable[[torch.Tensor], None], locate: Callable[[torch.Tensor, int, int], None]
    ) -> None:
        """In place of FSDP's own gradient offload. Sharded parameters then get no `.grad`.

        After each reduce-scatter and on its stream, `take` gets the flat result, and `locate` each sharded
        parameter with the start and length of its gradient in that.
        """
        members, post_backward = self._group.fsdp_params, self._group.post_backward
        is_taken = False

        def receive(member: Any, gradient: Any) -> None:
            nonlocal is_taken
            if not is_taken:
                take(gradient._base)
                is_taken = True
            locate(member.sharded_param, gradient.storage_offset(), gradient.numel())

        def diverted(*args: Any) -> None:
            nonlocal is_taken
            is_taken = False
            for member in members:
                member.offload_to_cpu, member.to_sharded_dtensor = False, functools.partial(receive, member)
            try:
                post_backward(*args)
            finally:
                for member in members:
                    member.offload_to_cpu = True
                    del member.to_sharded_dtensor

        self._group.post_backward = diverted

    def replace_collectives(self, all_gather: Any, reduce_scatter: Any, copy_in: Callable[..., None]) -> None:
        """`copy_in` fills the reduce-scatter's input from the gradients, for a number of ranks."""
        self._group._all_gather_comm, self._group._reduce_scatter_comm = all_gather, reduce_scatter
        self._copy_in = copy_in

    @property
    def partial_sum(self) -> torch.Tensor | None:
        """Under HSDP, the reduce-scattered gradients that have yet to be all-reduced."""
        return self._group._partial_reduce_output

    def reduce(self) -> None:
        self._group.reshard_after_backward = False
        if self.partial_sum is not None and self.partial_sum.is_cuda:
            # FSDP counts on its memory being that stream's, which it isn't once the model has been offloaded.
            self.partial_sum.record_stream(self._group.comm_ctx.reduce_scatter_stream)
        name = "foreach_reduce_scatter_copy_in"
        with patched(_fsdp_collectives, name, self._copy_in) if self._copy_in else contextlib.nullcontext():
            self._group.post_backward()

    def hand_over_gradients(self) -> None:
        """In place of `reduce` on one rank, where FSDP would copy each gradient three times."""
        for member in self._group.fsdp_params:
            member.accumulate_unsharded_grad_if_needed()
            full, sharded = member.unsharded_accumulated_grad, member.sharded_param
            full = member._unsharded_param.grad if full is None else full
            member.unsharded_accumulated_grad = member._unsharded_param.grad = None
            if full is not None and sharded.grad is None:
                sharded.grad = member.to_sharded_dtensor(full.detach().to(sharded.dtype).contiguous())
            elif full is not None:
                local_tensor(sharded.grad).add_(full.detach())

    def accumulators(self) -> dict[int, Callable[[], None]]:
        """By the id of each sharded parameter: adds its new gradient to a sum in the type of the reduction."""

        def accumulate(member: Any) -> None:
            member.accumulate_unsharded_grad_if_needed()
            member.to_accumulated_grad_if_needed()

        return {id(p.sharded_param): functools.partial(accumulate, p) for p in self._group.fsdp_params}

    def complete_gradients(self, trained: set[int]) -> None:
        """Give each trained parameter a gradient of one type, so that all ranks reduce the same bytes."""
        members = [p for p in self._group.fsdp_params if id(p.sharded_param) in trained]
        are_accumulated = any(p.unsharded_accumulated_grad is not None for p in members)
        for member in members:
            full = member._unsharded_param
            if member.unsharded_accumulated_grad is None:
                if full.grad is None:
                    full.grad = torch.zeros(full.shape, dtype=full.dtype, device=full.device)
                if are_accumulated:
                    member.to_accumulated_grad_if_needed()

    def gradients(self) -> list[torch.Tensor]:
        """Those that FSDP holds, reduced or not."""
        found = [
            each
            for p in self._group.fsdp_params
            for each in (p.sharded_param.grad, p.unsharded_accumulated_grad)
        ]
        return [gradient for gradient in (*found, self.partial_sum) if gradient is not None]

    def clear_gradients(self) -> None:
        self._group._partial_reduce_output = None
        for member in self._group.fsdp_params:
            member.sharded_param.grad = member._unsharded_param.grad = None
            member.unsharded_accumulated_grad = None


def _unshard_into(member: Any, parameter: nn.Parameter) -> None:
    full = member._unsharded_param.data
    # Code that goes past `__torch_function__` would read freed memory.
    blank = full.new_full((), math.nan if full.is_floating_point() else 0).expand(full.shape)

    def to_sharded() -> None:
        set_raw_data(parameter, blank)
        member.free_unsharded_param()
        member.sharded_state = ShardedState.SHARDED

    def to_unsharded() -> None:
        set_raw_data(parameter, full)
        member.sharded_state = ShardedState.UNSHARDED

    member._unsharded_param, member.to_sharded, member.to_unsharded = parameter, to_sharded, to_unsharded
    set_raw_data(parameter, blank)


@functools.cache
def _copyable(fsdp_class: type, plain: Any) -> type:
    """FSDP's class for a block refuses copies, and converts the shards, which it expects to find in the block."""
    members = {
        "__new__": lambda _, *args, **kwargs: plain(*args, **kwargs),
        "__deepcopy__": getattr(plain, "__deepcopy__", None),
        "__reduce_ex__": lambda module, _: (object.__new__, (plain,), module.__getstate__()),
        "_apply": plain._apply,
        # peft calls these to reach the shards. Only the schedule may say when a block is whole.
        "reshard": do_nothing,
        "unshard": do_nothing,
    }
    return type(fsdp_class.__name__, (fsdp_class,), members)


def _restore_class(module: nn.Module, ours: type, plain: type) -> None:
    _module_state_mapping.pop(module, None)
    if type(module) is ours:
        module.__class__ = plain
    elif type(module).__bases__ == (ours,):
        # A parametrization has given it a class of its own.
        type(module).__bases__ = (plain,)


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    # In PyTorch 2.11 a module has at most one.
    return [state._fsdp_param_group] if state._fsdp_param_group else []


class RootState:
    """The outermost module given to `fully_shard`. Lockstep decides when groups all-gather and reduce."""

    def __init__(self, module: nn.Module) -> None:
        self._state = module._get_fsdp_state()  # type: ignore[operator]
        self._state._lazy_init()
        states = self._state._state_ctx.all_states
        self._groups = [group for state in states for group in _groups_of(state)]
        self.groups = {group.modules[0]: ParamGroup(group) for group in self._groups}
        hooks = [hook for s in states for hook in (s._pre_forward_hook_handle, s._post_forward_hook_handle)]
        for group in self._groups:
            # These would reshard on the one rank that asks for a state dict, and expect shards after a load.
            hooks += group._module_to_pre_save_state_dict_hook_handle.values()
            hooks += group._module_to_pre_load_state_dict_hook_handle.values()
            hooks += [member._post_load_hook_handle for member in group.fsdp_params]
            for member in group.fsdp_params:
                if not member.orig_dtype.is_floating_point:
                    # PyTorch 2.11 would cast quantized weights to the compute type.
                    member.param_dtype = None
        for hook in hooks:
            hook.remove()

    def leave_modules_plain(
        self, before: Mapping[nn.Module, tuple[type, set[str]]], patches: Patches
    ) -> None:
        """`before` has each module's class and attributes. FSDP is done with the attributes that it has added."""
        for module, (plain, names) in before.items():
            for name in vars(module).keys() - names:
                del vars(module)[name]
            if type(module) is not plain:
                kind: Any = type(module)
                module.__class__ = ours = _copyable(kind, plain)
                patches.on_undo(_restore_class, module, ours, plain)

    @contextlib.contextmanager
    def without_all_reduce(self) -> Iterator[None]:
        with Patches() as patches:
            for group in self._groups:
                patches.set(group, "all_reduce_grads", False)
            yield

    def finish_backward(self) -> None:
        """Have the current stream wait for all reductions, and free their inputs."""
        for group in self._groups:
            # In any other state the callback would reduce it.
            group._training_state = TrainingState.POST_BACKWARD
        self._state._root_post_backward_final_callback()

    def finish_forward(self) -> None:
        """Free the last all-gather's output, which FSDP keeps for overlap."""
        context = self._state._comm_ctx
        if context.all_gather_state:
            context.all_gather_copy_in_stream.wait_event(context.all_gather_state.event)
            context.all_gather_stream.wait_event(context.all_gather_state.event)
            context.all_gather_state = None

    def wait_for_new_weights(self) -> None:
        """FSDP all-gathers on streams of its own, which must wait for the optimizer."""
        current = self._state._device_handle.current_stream()
        self._state._comm_ctx.all_gather_copy_in_stream.wait_stream(current)
        self._state._comm_ctx.all_gather_stream.wait_stream(current)
