"""FSDP2's private names."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp._fully_shard._fsdp_common import TrainingState


def local_tensor(sharded: Any) -> torch.Tensor:
    """This rank's rows of a DTensor: the live memory, with no autograd in between."""
    return sharded._local_tensor.detach()


class ParamGroup:
    """The parameters that FSDP all-gathers and reduce-scatters together."""

    def __init__(self, group: Any) -> None:
        self._group = group

    def gather(self) -> None:
        self._group.unshard()
        self._group.wait_for_unshard()

    def reshard(self) -> None:
        self._group._to_sharded()

    def keep_freezes(self) -> None:
        """FSDP would forget a `requires_grad_` that was called while the model held unsharded parameters."""
        to_sharded = self._group._to_sharded

        def remembering() -> None:
            for member in self._group.fsdp_params if self._group.is_unsharded else ():
                if member.sharded_param.requires_grad != member._unsharded_param.requires_grad:
                    member.sharded_param.requires_grad_(member._unsharded_param.requires_grad)
            to_sharded()

        self._group._to_sharded = remembering

    def unsharded_parameters(self) -> dict[int, tuple[Any, Any]]:
        """Each sharded parameter by id, with the unsharded one that FSDP would make at its first all-gather."""
        size = self._group._all_gather_process_group.size()
        for member in self._group.fsdp_params:
            if not hasattr(member, "_unsharded_param"):
                dtype = member.param_dtype or member.orig_dtype
                member.init_all_gather_outputs(
                    [member._sharded_param_data.numel()], [dtype], size, self._group.device
                )
                member.init_unsharded_param()
                member.free_unsharded_param()
        return {id(p.sharded_param): (p.sharded_param, p._unsharded_param) for p in self._group.fsdp_params}

    def before_post_backward(self, callback: Callable[["ParamGroup"], None]) -> None:
        post_backward = self._group.post_backward

        def preceded(*args: Any) -> None:
            callback(self)
            post_backward(*args)

        self._group.post_backward = preceded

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

    def set_post_backward(self, *, reduce: bool, reshard: bool) -> None:
        self._group.reduce_grads = reduce
        self._group.reshard_after_backward = reshard

    def awaits_another_backward(self) -> bool:
        """Whether an earlier call of this group has yet to be differentiated."""
        return bool(self._group._post_forward_indices)

    def complete_gradients(self, trained: set[int]) -> None:
        """Give each trained parameter a gradient of one type, so that all ranks reduce the same bytes."""
        members = [p for p in self._group.fsdp_params if id(p.sharded_param) in trained]
        are_accumulated = any(p.unsharded_accumulated_grad is not None for p in members)
        for member in members:
            whole = member._unsharded_param
            if member.unsharded_accumulated_grad is None:
                if whole.grad is None:
                    whole.grad = torch.zeros(whole.shape, dtype=whole.dtype, device=whole.device)
                if are_accumulated:
                    member.to_accumulated_grad_if_needed()

    def clear_gradients(self) -> None:
        for member in self._group.fsdp_params:
            member.sharded_param.grad = member._unsharded_param.grad = None
            member.unsharded_accumulated_grad = None


def _groups_of(state: Any) -> list[Any]:
    if hasattr(state, "_fsdp_param_groups"):
        return state._fsdp_param_groups
    # In PyTorch 2.11 a module has at most one.
    return [state._fsdp_param_group] if state._fsdp_param_group else []


class RootState:
    """The outermost module given to `fully_shard`."""

    def __init__(self, module: nn.Module) -> None:
        self._state = module._get_fsdp_state()  # type: ignore[operator]
        self._state._lazy_init()
        states = self._state._state_ctx.all_states
        self._groups = [group for state in states for group in _groups_of(state)]
        self.groups = [ParamGroup(group) for group in self._groups]

    def finish_backward(self) -> None:
        """Run every group's post-backward step, and wait for its reduction."""
        self._state._root_post_backward_final_callback()

    def wait_for_new_weights(self) -> None:
        """FSDP all-gathers on streams of its own, and only a forward pass makes them wait for the optimizer."""
        current = self._state._device_handle.current_stream()
        self._state._comm_ctx.all_gather_copy_in_stream.wait_stream(current)
        self._state._comm_ctx.all_gather_stream.wait_stream(current)

    def count_calls(self) -> int:
        return len(self._state._comm_ctx.post_forward_order)

    def forget_calls(self, since: int) -> None:
        """FSDP lists every call for its backward prefetch, also those that will never be differentiated."""
        order = self._state._comm_ctx.post_forward_order
        while len(order) > since:
            indices = order.pop()._post_forward_indices
            if indices and indices[-1] == len(order):
                indices.pop()

    def abandon_pass(self) -> None:
        """After an exception, so that the next pass starts afresh."""
        context = self._state._state_ctx
        context.iter_forward_root = None
        context.post_backward_final_callback_queued = False
        for state in context.all_states:
            state._training_state = TrainingState.IDLE
            state._modules_to_run_forward.clear()
        for group in self._groups:
            group._training_state = TrainingState.IDLE
            group.finalize_backward()
        self._state._comm_ctx.post_forward_order.clear()
