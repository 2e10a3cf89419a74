"""A DeepSpeed checkpoint, in which each ZeRO rank has flat partitions of the master weights and their state."""

import math
from collections.abc import Iterator
from typing import Any

import torch

from lockstep.checkpointing.foreign.contents import Contents, Source
from lockstep.checkpointing.foreign.paths import ForeignPath
from lockstep.checkpointing.foreign.unpickling import load_torch
from lockstep.errors import CheckpointError

MODEL_FILES = ("mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt")
# DeepSpeed's own entries beside the client's.
BOOKKEEPING = (
    "module buffer_names optimizer param_shapes frozen_param_shapes shared_params frozen_param_fragments data_sampler "
    "random_ltd sparse_tensor_module_names skipped_steps global_samples dp_world_size mp_world_size ds_config "
    "ds_version"
)


def is_deepspeed(folder: ForeignPath) -> bool:
    return any(map(folder.has, MODEL_FILES)) or any(folder.glob("*_optim_states.pt"))


def read_deepspeed(folder: ForeignPath, contents: Contents) -> None:
    is_stage_3 = any(folder.glob("zero_pp_rank_*_model_states.pt"))
    first = load_torch(folder / MODEL_FILES[is_stage_3])
    if first.get("mp_world_size", 1) > 1 or any(folder.glob("*expert*")):
        raise CheckpointError(
            f"{folder} is from tensor, pipeline or expert parallelism, which can't be imported."
        )
    size, weights = first["dp_world_size"], dict(first["module"] or {})
    if is_stage_3:
        weights = {name: value for name, value in weights.items() if name in first["buffer_names"]}
        weights |= _frozen_weights(folder, first)
    optimizer = first.get("optimizer")
    if is_stage_3 or (optimizer is None and first.get("param_shapes")):
        prefix = "bf16_" if any(folder.glob("bf16_*")) else ""
        files = [folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in range(size)]
        ranks = [load_torch(file)["optimizer_state_dict"] for file in files]
        masters, optimizer = _join(ranks, first["param_shapes"], is_stage_3)
        weights |= masters
    weights |= {
        alias: weights[name] for alias, name in first.get("shared_params", {}).items() if name in weights
    }
    contents.add("model", weights)
    if optimizer and "param_groups" in optimizer:
        contents.add("optimizer", optimizer)
    elif optimizer:
        contents.left_out.append("the state of DeepSpeed's half-precision optimizer of stage 0")
    contents.take_in({key: value for key, value in first.items() if key not in BOOKKEEPING.split()})


def _frozen_weights(folder: ForeignPath, first: dict[str, Any]) -> dict[str, Source]:
    if not (shapes := first.get("frozen_param_shapes")):
        return {}
    files = [
        folder / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt" for rank in range(first["dp_world_size"])
    ]
    ranks = [load_torch(file)["frozen_param_fragments"] for file in files]
    return {
        name: Source.joined(shape, [rank[name].view(-1) for rank in ranks]) for name, shape in shapes.items()
    }


def _join(ranks: list[Any], shapes: list[Any], is_stage_3: bool) -> tuple[dict[str, Source], dict[str, Any]]:
    """The master weights, and an optimizer's state dict by parameter name."""
    masters, inner = ("fp32_flat_groups", "optimizer_state_dict")
    if not is_stage_3:
        masters, inner = "single_partition_of_fp32_groups", "base_optimizer_state"
    if not isinstance(ranks[0][inner], dict):
        raise CheckpointError("It was saved with elastic_checkpoint. Have DeepSpeed save it again without.")
    groups = [group for group in ranks[0][inner]["param_groups"] if group["params"]]
    # Each flat tensor, with its group and its number in the inner optimizer.
    flats = [(number, group, key) for number, group in enumerate(groups) for key in group["params"]]
    weights, state, named = {}, dict[str, Any](), [group | {"params": []} for group in groups]
    paddings = ranks[0].get("param_alignment_paddings") or [None] * len(flats)
    for index, ((number, group, key), members) in enumerate(zip(flats, shapes, strict=True)):
        kept = [rank[inner]["state"].get(key, {}) for rank in ranks]
        counts = {"step": group["step"]} if "step" in group else {}
        counts |= {name: value for name, value in kept[0].items() if not _is_flat(value)}
        columns = {name: [each[name] for each in kept] for name in kept[0] if name not in counts}
        columns[""] = [rank[masters][index] for rank in ranks]
        for name, pieces in columns.items():
            cut = _stage_3(members, pieces) if is_stage_3 else _stage_2(members, pieces, paddings[index])
            for parameter, source in cut:
                if name:
                    state.setdefault(parameter, dict(counts))[name] = source
                else:
                    weights[parameter] = source
        named[number]["params"] += members
    return weights, {"state": state, "param_groups": named}


def _is_flat(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 1


def _stage_2(shapes: Any, pieces: list[torch.Tensor], paddings: Any) -> Iterator[tuple[str, Source]]:
    """The group's parameters lie end to end, and each rank has one partition of that."""
    offset = 0
    for (name, shape), padding in zip(shapes.items(), paddings or [0] * len(shapes), strict=True):
        yield name, Source.joined(shape, pieces, offset)
        offset += math.prod(shape) + padding


def _stage_3(shapes: Any, pieces: list[torch.Tensor]) -> Iterator[tuple[str, Source]]:
    """Each rank has an equal shard of every parameter."""
    offset = 0
    for name, shape in shapes.items():
        length = -(-math.prod(shape) // len(pieces))
        yield name, Source.joined(shape, [piece[offset : offset + length] for piece in pieces])
        offset += length
