"""What another library's checkpoint holds, with tensors that are read a range at a time."""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from safetensors import safe_open

from lockstep.checkpointing.foreign.paths import ForeignPath
from lockstep.checkpointing.foreign.unpickling import Inert, unreadable
from lockstep.errors import CheckpointError
from lockstep.pytree import children, rebuild

MODEL_KEYS = ("model", "state_dict", "module", "model_state_dict")
STEP_KEYS = ("global_step", "global_steps", "step")
# Where torchtitan keeps the step.
TRAIN_STATE = "train_state"


@dataclasses.dataclass(eq=False)
class Source:
    """A tensor in somebody's files. `read(start, stop)` returns those of its elements, flat."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[int, int], torch.Tensor]

    @classmethod
    def of(cls, tensor: "torch.Tensor | Source") -> "Source":
        if isinstance(tensor, Source):
            return tensor
        return cls(
            tuple(tensor.shape), tensor.dtype, lambda start, stop: tensor.detach().reshape(-1)[start:stop]
        )

    @classmethod
    def joined(cls, shape: Sequence[int], pieces: Sequence[torch.Tensor], offset: int = 0) -> "Source":
        """The one that begins at `offset` in the flat `pieces`, laid end to end."""
        starts = list(itertools.accumulate(map(len, pieces), initial=0))
        if offset + math.prod(shape) > starts[-1]:
            raise ValueError("its ranks' partitions are too short for its parameters")

        def read(start: int, stop: int) -> torch.Tensor:
            start, stop = start + offset, stop + offset
            wanted = range(bisect.bisect_right(starts, start) - 1, bisect.bisect_left(starts, stop))
            parts = [pieces[n].detach()[max(start - starts[n], 0) : stop - starts[n]] for n in wanted]
            return torch.cat([pieces[0].detach()[:0], *parts])

        return cls(tuple(shape), pieces[0].dtype, read)

    @classmethod
    def of_rows(
        cls, shape: Sequence[int], dtype: torch.dtype, rows: Callable[[int, int], torch.Tensor]
    ) -> "Source":
        width = math.prod(shape[1:])

        def read(start: int, stop: int) -> torch.Tensor:
            if start == stop:
                return torch.empty(0, dtype=dtype, device="cpu")
            return rows(start // width, -(-stop // width)).reshape(-1)[start % width :][: stop - start]

        return cls(tuple(shape), dtype, read)

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def full(self) -> torch.Tensor:
        return self.read(0, self.numel).clone().view(self.shape)

    def has_values_of(self, other: "Source", step: int = 2**22) -> bool:
        cuts = itertools.pairwise([0, *range(min(1024, self.numel), self.numel, step), self.numel])
        is_alike = (self.shape, self.dtype) == (other.shape, other.dtype)
        return self is other or (
            is_alike and all(torch.equal(self.read(*cut), other.read(*cut)) for cut in cuts)
        )


def read_safetensors(path: ForeignPath) -> dict[str, Source]:
    try:
        file = safe_open(path.on_disk(), framework="pt")
    except Exception as error:
        raise unreadable(path, error) from error

    def source(key: str) -> Source:
        piece = file.get_slice(key)
        if not (shape := piece.get_shape()) or 0 in shape:
            return Source.of(file.get_tensor(key))
        return Source.of_rows(shape, piece[:0].dtype, lambda first, last: piece[first:last])

    return {key: source(key) for key in file.keys()}  # noqa: SIM118


def as_values(node: Any) -> Any:
    """With full tensors of its own in place of sources, and plain dicts in place of inert objects."""
    if isinstance(node, Source | torch.Tensor):
        return Source.of(node).full()
    if isinstance(node, Inert):
        return as_values(dict(node) or node.state)
    members = children(node)
    return (
        node
        if members is None
        else rebuild(node, {key: as_values(member) for key, member in members.items()})
    )


@dataclasses.dataclass
class Contents:
    """Each table is by the name that a handle would have for the part, and in the order of the files."""

    models: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    # As `optimizer.state_dict()`, whose parameters may be numbers or names.
    optimizers: dict[str, dict[str, Any]] = dataclasses.field(default_factory=dict)
    schedulers: dict[str, Any] = dataclasses.field(default_factory=dict)
    objects: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Accelerate's files of stateful loaders, which only such a loader can use.
    loaders: dict[str, ForeignPath] = dataclasses.field(default_factory=dict)
    step: int = 0
    # Whether `save_pretrained` wrote the model, which may have rearranged weights that kept their names.
    is_pretrained: bool = False
    # What the files hold and Lockstep has no use for.
    left_out: list[str] = dataclasses.field(default_factory=list)
    # The entries of a saved dict that are none of the above.
    rest: dict[str, Any] = dataclasses.field(default_factory=dict)

    def tables(self) -> list[dict[str, Any]]:
        return [self.objects, self.schedulers, self.rest, self.models, self.optimizers]

    def add(self, kind: str, state: Any) -> None:
        """As "optimizer", "optimizer_1" and so on."""
        table = {"model": self.models, "optimizer": self.optimizers}.get(kind, self.schedulers)
        names = (f"{kind}_{number}" if number else kind for number in itertools.count())
        table[next(name for name in names if name not in table)] = state

    def take_in(self, saved: Any) -> None:
        """Sort the entries of a dict that a program has saved."""
        _require_names(saved)
        if _is_optimizer(saved):
            return self.add("optimizer", _nested(saved))
        if _is_model(saved):
            return self.add("model", saved)
        saved = dict(saved)
        # With Lightning's WeightAveraging, "state_dict" is the average.
        if "current_model_state" in saved and "optimizer_states" in saved:
            saved["state_dict"] = saved.pop("current_model_state")
        for key, value in saved.items():
            if key in MODEL_KEYS and isinstance(value, Mapping):
                self.add("model", value)
            elif _is_optimizer(value):
                self.optimizers[key] = _nested(value)
            elif key == TRAIN_STATE and isinstance(value, Mapping):
                self.rest[key] = value
            elif _is_model(value):
                self.models[key] = value
            elif key == "optimizer_states":
                for state in value:
                    self.add("optimizer", state)
            elif key in ("lr_scheduler", "lr_schedulers"):
                for state in value if isinstance(value, list) else filter(None, [value]):
                    self.add("scheduler", state)
                self.rest[key] = value
            elif isinstance(value, Mapping) and any(map(_is_optimizer, value.values())):
                # One `Stateful` around the model and its optimizer, as in PyTorch's tutorial.
                self.take_in(value)
            elif isinstance(value, Mapping) and "last_epoch" in value:
                self.schedulers[key] = value
            else:
                self.rest[key] = value
        if not self.models:
            self._take_loose_weights()
        places = [saved, saved[TRAIN_STATE]] if isinstance(saved.get(TRAIN_STATE), Mapping) else [saved]
        steps = (as_values(place[key]) for place in places for key in STEP_KEYS if key in place)
        self.step = next((int(step) for step in steps if isinstance(step, int | torch.Tensor)), self.step)
        for weights in self.models.values():
            _require_names(weights)
        return None

    def _take_loose_weights(self) -> None:
        """torchtitan keeps them at the top level, beside the optimizer."""
        keys = [
            key
            for key, value in self.rest.items()
            if key not in STEP_KEYS
            and (isinstance(value, torch.Tensor | Source) or key.endswith("_extra_state"))
        ]
        if keys:
            self.add("model", {key: self.rest.pop(key) for key in keys})


def _require_names(saved: Any) -> None:
    if not isinstance(saved, Mapping):
        raise CheckpointError(f"it holds a {type(saved).__name__}, not a dict. Save a state dict.")
    if odd := [key for key in saved if not isinstance(key, str) or not key or key.startswith(".")]:
        raise CheckpointError(
            f"its key {odd[0]!r} can't name a part or a weight. Save it again, with a name for each key."
        )


def _is_optimizer(node: Any) -> bool:
    return isinstance(node, Mapping) and any(str(key).partition(".")[0] == "param_groups" for key in node)


def _nested(optimizer: Mapping[str, Any]) -> dict[str, Any]:
    """Undo `flatten_optimizer_state_dict`, which gives "state.<name>.<key>" and "param_groups.<name>.<key>"."""
    if "param_groups" in optimizer:
        return dict(optimizer)
    tables: dict[str, dict[str, dict[str, Any]]] = {"state": {}, "param_groups": {}}
    for label, value in optimizer.items():
        table, _, rest = label.partition(".")
        parameter, _, key = rest.rpartition(".")
        if key != "param_names":
            tables[table].setdefault(parameter, {})[key] = value
    groups: dict[str, dict[str, Any]] = {}
    for parameter, settings in tables["param_groups"].items():
        settings = as_values(dict(sorted(settings.items())))
        groups.setdefault(repr(settings), settings | {"params": []})["params"].append(parameter)
    return {"state": tables["state"], "param_groups": list(groups.values())}


def _is_model(node: Any) -> bool:
    members = node.values() if isinstance(node, Mapping) else ()
    return bool(members) and all(isinstance(member, torch.Tensor | Source) for member in members)
