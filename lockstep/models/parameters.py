"""A model's distinct parameters, with the types of their master weights and compute copies."""

import dataclasses
from collections.abc import Collection, Container
from typing import Any

import torch
from torch import nn

from lockstep.deferred import Deferred
from lockstep.errors import ConfigError
from lockstep.host_memory import LARGE, blank, give_back_free_pages
from lockstep.internals.torch import (
    copy_tensor_hooks,
    own_parameters,
    plain_name,
    put_parameter,
    zero_all,
)
from lockstep.ranks.communicator import Communicator
from lockstep.ranks.mesh import ParallelMesh
from lockstep.shards import Box, Shard, cut_box
from lockstep.transfers import pin_together

HALF_TYPES = (torch.bfloat16, torch.float16)
# Under fp8, only the operands of some matrix products are narrower than this.
COMPUTE_TYPES = {"no": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


@dataclasses.dataclass(kw_only=True, eq=False)
class ParamInfo:
    """One parameter, with every place where the model holds it. Tied weights share one."""

    names: list[str]
    places: list[tuple[nn.Module, str]]
    # The object that the user's model came with, which an optimizer may hold.
    given: nn.Parameter
    # The same, unless that was deferred. The model holds it between passes, and autograd accumulates into it.
    parameter: nn.Parameter
    shape: tuple[int, ...]
    is_trained: bool
    arrival_dtype: torch.dtype
    master_dtype: torch.dtype
    compute_dtype: torch.dtype
    # How it lies in memory when the model computes, if not in row-major order: `channels_last`, or transposed.
    strides: tuple[int, ...] | None = None
    # Whether it is the table of an embedding with `sparse=True`, and trained.
    is_sparse: bool = False
    # Whether it rests in a pinned buffer beside the other parameters of its block.
    is_pinned: bool = False
    # Elements to leave free after it in a flat buffer, so that all tensor-parallel ranks have one layout.
    padding: int = 0
    _initial_value: torch.Tensor | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def numel(self) -> int:
        return torch.Size(self.shape).numel()

    def current(self) -> torch.Tensor:
        module, attribute = self.places[0]
        table = own_parameters(module)
        return table[attribute] if attribute in table else self.parameter  # noqa: SIM401 (TorchScript's has no get)

    def put(self, tensor: torch.Tensor) -> None:
        for module, attribute in self.places:
            put_parameter(module, attribute, tensor)

    def swap(self, old: torch.Tensor, new: torch.Tensor) -> None:
        """Only where the model still holds `old`: the user may have pruned or replaced a layer."""
        for module, attribute in self.places:
            table = own_parameters(module)
            if attribute in table and table[attribute] is old:
                table[attribute] = new

    def as_replica(self, mesh: ParallelMesh) -> Shard:
        """For master weights that every rank holds whole. Not `data`, to which a user may assign new memory."""
        return mesh.replicated(self.parameter, self.shape)

    def materialize(self, comm: Communicator, device: torch.device) -> None:
        """Give the parameter the coordinator's value, on `device` and in its master type. Collective."""
        self._hold(_from_coordinator(self.parameter, comm).to(device, self.master_dtype))

    def keep_part(self, comm: Communicator, box: Box, *, needs_values: bool) -> "ParamPart":
        """Shrink the parameter to `box` of the coordinator's value, or to a blank of that shape. Collective."""
        part = cut_box(_from_coordinator(self.parameter, comm), box)
        device = self.parameter.device
        self._hold(
            part.to(
                device,
                copy=bool(box),
                memory_format=torch.contiguous_format if box else torch.preserve_format,
            )
            if needs_values
            else blank(part.shape, part.dtype, device)
        )
        changes: Any = {"shape": tuple(part.shape), "strides": None if box else self.strides}
        return ParamPart(**vars(self) | changes, full=self)

    def set_aside(self, device: torch.device, dtype: torch.dtype) -> None:
        """Put the value aside for `fill_shard`. The blank that an engine then shards is never written to."""
        self._initial_value = self.parameter.data
        self._hold(blank(self.shape, dtype, device))

    def fill_shard(self, comm: Communicator, master: Shard) -> None:
        """Fill this rank's part with the coordinator's value. Collective."""
        value, self._initial_value = self._initial_value, None
        assert value is not None
        master.fill_from(_from_coordinator(value, comm))
        if self.numel >= LARGE:
            give_back_free_pages()

    def restore(self) -> None:
        """Undo `set_aside`, after an engine failed to start."""
        if self._initial_value is not None:
            if self.parameter is self.given:
                self.given.data = self._initial_value
            self.put(self.given)

    def _hold(self, data: torch.Tensor) -> None:
        if isinstance(self.parameter, Deferred):
            self.parameter = nn.Parameter(data, self.is_trained)
            copy_tensor_hooks(self.given, self.parameter)
            self.put(self.parameter)
        self.parameter.grad = None
        self.parameter.data = data
        self.parameter.requires_grad_(self.is_trained)


@dataclasses.dataclass(kw_only=True, eq=False)
class ParamPart(ParamInfo):
    """This rank's part of a parameter, which an engine takes for the whole. As a key, it equals the whole."""

    full: ParamInfo

    def __hash__(self) -> int:
        return hash(self.full)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.full


def all_reduce_gradients(parameters: list[Any], comm: Communicator) -> None:
    """Sum `.grad`, in one all-reduce for each dtype. A missing gradient counts as zero."""
    for dtype in dict.fromkeys(parameter.dtype for parameter in parameters):
        alike = [parameter for parameter in parameters if parameter.dtype == dtype]
        for parameter in alike:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
        flat = torch.cat([parameter.grad.reshape(-1) for parameter in alike])
        comm.allreduce_(flat)
        for parameter, piece in zip(alike, flat.split([p.numel() for p in alike]), strict=True):
            parameter.grad.copy_(piece.view(parameter.shape))


def keep_on_first_replica(parameters: list[Any], mesh: ParallelMesh) -> None:
    """Before a backward pass adds to all-reduced gradients, which the next sum would count on every rank."""
    if mesh.gradient.rank:
        zero_all([parameter.grad for parameter in parameters if parameter.grad is not None])


def pin_block(params: list[ParamInfo]) -> None:
    """Move offloaded parameters into pinned memory. Subclasses, as quantized weights are, move themselves."""
    plain = [info for info in params if type(info.parameter) is nn.Parameter]
    for info, pinned in zip(plain, pin_together([info.parameter.data for info in plain]), strict=True):
        info.parameter.data, info.is_pinned = pinned, True


def _from_coordinator(tensor: torch.Tensor, comm: Communicator) -> torch.Tensor:
    if not isinstance(tensor, Deferred):
        value = tensor.data.to(comm.device)
    elif comm.rank == 0:
        value = tensor.compute().to(comm.device)
    else:
        value = blank(tensor.shape, tensor.dtype, comm.device)
    comm.broadcast_(value)
    return value


def find_params(
    model: nn.Module, optimized: Collection[int], compute: torch.dtype, also_trained: Container[int] = ()
) -> list[ParamInfo]:
    """Trained are those of the ids `optimized` that require a gradient, or that are `also_trained`."""
    params: dict[int, ParamInfo] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for name, parameter in module.named_parameters(path, recurse=False, remove_duplicate=False):
            if id(parameter) not in params:
                is_trained = (
                    (parameter.requires_grad or id(parameter) in also_trained)
                    and id(parameter) in optimized
                    and not _is_empty(parameter)
                )
                params[id(parameter)] = _new_info(name, parameter, is_trained, compute)
            params[id(parameter)].names.append(plain_name(name))
            params[id(parameter)].places.append((module, name.rpartition(".")[2]))
            if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse:
                _mark_as_sparse(params[id(parameter)])
    return list(params.values())


def _mark_as_sparse(info: ParamInfo) -> None:
    if info.is_trained:
        # A copy in half precision would get a dense gradient.
        info.is_sparse, info.compute_dtype = True, info.master_dtype


def _is_empty(parameter: nn.Parameter) -> bool:
    return not nn.parameter.is_lazy(parameter) and parameter.numel() == 0


def unusual_strides(tensor: torch.Tensor) -> tuple[int, ...] | None:
    """None for row-major order, and for a tensor with gaps, which any copy would close."""
    if tensor.layout != torch.strided or not tensor.numel() or (tensor.is_contiguous() and tensor.ndim < 4):
        return None
    strides = tensor.stride()
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True))
    is_row_major = strides == torch.empty(tensor.shape, device="meta").stride()
    return strides if span == tensor.numel() and not is_row_major else None


def laid_out(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """`tensor` with these strides, through a differentiable copy if need be."""
    if tensor.stride() == strides:
        return tensor
    return torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


def _new_info(name: str, parameter: nn.Parameter, is_trained: bool, compute: torch.dtype) -> ParamInfo:
    if nn.parameter.is_lazy(parameter):
        raise ConfigError(f"The parameter {name} has no shape yet. Run one batch through the model first.")
    if parameter.is_meta:
        raise ConfigError(
            f"The parameter {name} is on the meta device and has no values. Build the model inside "
            "`with strategy.init_context(lazy=True):` in place of the meta device."
        )
    arrival = parameter.dtype
    # As under autocast, doubles and integers are left alone.
    follows_precision = arrival in (*HALF_TYPES, torch.float32)
    return ParamInfo(
        names=[],
        places=[],
        given=parameter,
        parameter=parameter,
        shape=tuple(parameter.shape),
        strides=unusual_strides(parameter),
        is_trained=is_trained,
        arrival_dtype=arrival,
        master_dtype=torch.float32 if is_trained and follows_precision else arrival,
        compute_dtype=compute if follows_precision else arrival,
    )
