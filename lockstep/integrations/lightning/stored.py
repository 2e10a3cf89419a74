"""A checkpoint's folder as the dict that Lightning and its hooks expect."""

import collections
import functools
import io
import itertools
import math
import pickle
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch

from lockstep.checkpointing import open_folder, read_state_dict
from lockstep.checkpointing.format import layout
from lockstep.checkpointing.format.manifest import DTYPES, TensorRecord
from lockstep.checkpointing.format.reader import SHARED_DOCUMENT, Reader, Request
from lockstep.checkpointing.restore import open_together
from lockstep.errors import CheckpointError, warn
from lockstep.integrations.lightning.files import is_ours
from lockstep.pytree import map_tensors
from lockstep.ranks.agreement import together
from lockstep.ranks.communicator import Communicator, LocalCommunicator
from lockstep.ranks.shared_tensors import gather_to_host
from lockstep.rng import CPU
from lockstep.shards import Shard

# The part with all entries of a `Trainer`'s dict but the weights and the optimizers' state.
ENTRIES = "lightning"
# Lockstep's own keys among those: the part of each state dict, and the entries that had to be pickled.
STATE_DICTS = ".state_dicts"
PICKLES = ".pickles"
HYPERPARAMETERS = (
    "hyper_parameters",
    "hparams_type",
    "datamodule_hyper_parameters",
    "datamodule_hparams_type",
)


class LazyDict(collections.UserDict[Any, Any]):
    """It is read from the files when it is first used."""

    def __init__(self, source: Callable[[], dict[Any, Any]] | Mapping[Any, Any]) -> None:
        self._read = source if callable(source) else functools.partial(dict, source)

    @functools.cached_property
    def data(self) -> dict[Any, Any]:  # type: ignore[override]
        return self._read()

    @property
    def was_used(self) -> bool:
        return "data" in vars(self)

    def copy(self) -> Any:
        return dict(self)

    __copy__ = copy

    def __reduce__(self) -> tuple[Any, ...]:
        return collections.OrderedDict, (), None, None, iter(self.items())


def read_now(value: Any) -> Any:
    """With the contents of each `LazyDict` in its place."""
    if type(value) is dict:
        return {key: read_now(each) for key, each in value.items()}
    return value.data if isinstance(value, LazyDict) else value


class StoredCheckpoint:
    """With `comm`, opening it and `read_weights` are collective."""

    def __init__(self, path: Any, comm: Communicator | None = None) -> None:
        self._comm = comm or LocalCommunicator(CPU)
        self._folder = open_folder(path)
        self._reader: Reader = open_together(self._comm, "load", self._folder)
        self.part_names = [name for name in self._reader.manifest.parts if not name.startswith(".")]

    def require_unchanged(self) -> None:
        if layout.current_id(self._folder) != self._reader.manifest.id:
            raise CheckpointError(
                f"The checkpoint at {self._folder} was replaced during the load. Load it again."
            )

    def document(self, part: str) -> Any:
        return self._reader.read_documents({part: SHARED_DOCUMENT})[part]

    def read_values(
        self, part: str, weights_only: bool | None, optional: Container[str] = ()
    ) -> dict[str, Any]:
        entries = self.document(part)
        for key, pickled in entries.pop(PICKLES, {}).items():
            try:
                entries[key] = torch.load(io.BytesIO(pickled), "cpu", weights_only=weights_only)
            except pickle.UnpicklingError:
                if weights_only or key not in optional:
                    raise
                warn(
                    f"Of the checkpoint's {key}, the objects are left out. To unpickle them, pass weights_only=False."
                )
        return entries

    def read_weights(self, part: str) -> dict[str, Any]:
        document, tensors = self.document(part), self._read_shared(self._reader.named_tensors(part))
        tensors |= {alias: tensors[key] for alias, key in document["aliases"].items()} | document[
            "extra_state"
        ]
        given = document.get("given_keys", {})
        state = collections.OrderedDict((given.get(key, key), tensors[key]) for key in document["keys"])
        vars(state).update(document.get("attributes", {}))
        return state

    def _read_shared(self, records: Mapping[str, TensorRecord]) -> dict[str, torch.Tensor]:
        """Each rank reads a slice of each tensor, and each machine then holds the full ones once."""
        comm, shards = self._comm, {}
        if comm.size == 1:
            return self._reader.read_full(records)
        for key, record in records.items():
            count = math.prod(record.shape)
            chunk = max(1, -(-count // comm.size))
            start, stop = (min(count, rank * chunk) for rank in (comm.rank, comm.rank + 1))
            data = torch.empty(stop - start, dtype=DTYPES[record.dtype], device="cpu")
            shards[key] = Shard(shape=tuple(record.shape), data=data, start=start, chunk=chunk)
        requests = [Request(records[key], shard.data, shard.start) for key, shard in shards.items()]
        together(comm, "load", lambda: self._reader.read(requests))
        return dict(zip(shards, gather_to_host(comm, list(shards.values()), range(comm.size)), strict=True))

    def read_optimizers(self, part: str, outlines: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """As `state_dict()` gives them. An outline has one optimizer's `param_groups`, where those were saved."""
        groups, states = self.document(part)["groups"], []
        by_name = functools.cache(lambda: self._read_part(part)["state"])
        for index, outline in enumerate(outlines):
            rest = len(groups) if index == len(outlines) - 1 else 1
            count = len(outline["param_groups"]) if outline else rest
            named, groups, numbers = groups[:count], groups[count:], itertools.count()
            numbered = outline.get("param_groups") or [
                group | {"params": [next(numbers) for _ in group["params"]]} for group in named
            ]
            places = {
                name: place
                for theirs, ours in zip(named, numbered, strict=True)
                for name, place in zip(theirs["params"], ours["params"], strict=False)
            }
            read = functools.partial(_numbered_state, by_name, places, f".optimizer{index}")
            states.append({"state": LazyDict(read), "param_groups": numbered})
        return states

    def _read_part(self, part: str) -> Any:
        state = read_state_dict(self._folder, part)
        self.require_unchanged()
        return state

    def read_lazily(self, part: str) -> Any:
        kind = self._reader.part(part).kind
        if kind == "optimizer":
            return self.read_optimizers(part, [{}])[0]
        return LazyDict(lambda: self.read_weights(part)) if kind == "model" else self._read_part(part)

    def read_for_trainer(self, weights_only: bool | None, optional: Container[str] = ()) -> dict[str, Any]:
        checkpoint = self.read_values(ENTRIES, weights_only, optional)
        for key, part in checkpoint.pop(STATE_DICTS, {"state_dict": "model"}).items():
            checkpoint[key] = self.read_weights(part)
        if "optimizer" in self.part_names:
            checkpoint["optimizer_states"] = self.read_optimizers("optimizer", checkpoint["optimizer_states"])
        return checkpoint


def _numbered_state(read: Callable[[], Any], places: Mapping[str, int], global_key: str) -> dict[Any, Any]:
    saved = read()
    return {place: saved[name] for name, place in places.items() if name in saved} | saved.get(global_key, {})


def load_file_or_folder(
    load: Callable[..., Any], path: Any, map_location: Any = None, weights_only: bool | None = None
) -> Any:
    """What `load_from_checkpoint` reads. A folder's tensors stay on the CPU, unless `map_location` is a device."""
    if not is_ours(path):
        return load(path, map_location=map_location, weights_only=weights_only)
    checkpoint = StoredCheckpoint(path).read_for_trainer(weights_only)
    if isinstance(map_location, str | torch.device) and "state_dict" in checkpoint:
        checkpoint["state_dict"] = map_tensors(
            lambda tensor: tensor.to(map_location), checkpoint["state_dict"]
        )
    return checkpoint
