"""Reading pickles without running their code. They may name tensors, containers and some classes that stay inert."""

import collections
import importlib
import io
import pickle
import types
import zipfile
from typing import Any

import torch

from lockstep.checkpointing.foreign.paths import ForeignPath
from lockstep.errors import CheckpointError, printable
from lockstep.internals import pickles

HARMLESS = {
    "builtins": "bool bytearray bytes complex dict float frozenset int list range set slice str tuple",
    "torch": "Size device",
    "numpy": "dtype",
    **pickles.BUILDERS,
}
CONTAINERS = (collections.OrderedDict, collections.defaultdict, collections.Counter, collections.deque)
# Their objects describe a run or a layout, and are read as plain data.
DESCRIPTIVE = (
    "accelerate. argparse. deepspeed. lightning. lightning_fabric. omegaconf. pathlib. pytorch_lightning. "
    "torch.Tensor torch.distributed. transformers. typing. numpy.ndarray"
)


class Inert(dict):
    """Stands for an object of a class that is never imported: it keeps its arguments, items and attributes."""

    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "Inert":
        made = super().__new__(cls)
        made.arguments = arguments
        return made

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def __hash__(self) -> int:  # type: ignore[override]
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def field(self, name: str) -> Any:
        return self.state[name]


class Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = pickles.RENAMED_MODULES.get(module, module)
        if name in HARMLESS.get(module, "").split():
            function = getattr(importlib.import_module(module), name)
            # A pickle can set attributes of whatever it names, so it gets a function of its own.
            return function if isinstance(function, type) else lambda *args: function(*args)
        if (module, name) == pickles.TENSOR_WITH_ATTRIBUTES:
            # A tensor with attributes, which are left behind.
            return lambda rebuild, kind, args, attributes: rebuild(*args)
        if module == "collections" and (found := [kind for kind in CONTAINERS if kind.__name__ == name]):
            return found[0]
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        if f"{module}.{name}".startswith((*DESCRIPTIVE.split(), *pickles.UNNEEDED_BUILDERS)):
            return type(name, (Inert,), {})
        raise CheckpointError(
            f"it names {printable(f'{module}.{name}'[:200])}, and Lockstep runs no code from a pickle. If you "
            "trust the file, open it with torch.load, take that object out, and save it again."
        )


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type(name, (_Ignored,), {})


class _Ignored(Inert):
    """Whatever a pickle does with an object, it can do with this."""

    def __call__(self, *_: Any) -> "_Ignored":
        return self

    extend = append = __call__


def load_description(path: ForeignPath) -> Any:
    """What `torch.save` wrote of an object of any class, with every object in it `Inert`."""
    return load_torch(path, unpickler=_InertUnpickler)


def load_torch(source: ForeignPath | bytes, where: object = None, unpickler: Any = Unpickler) -> Any:
    """What `torch.save` wrote. A file's tensors are mapped, and read only when they are used."""
    try:
        file: Any = io.BytesIO(source) if isinstance(source, bytes) else source.on_disk()
        with zipfile.ZipFile(file) as archive:
            # torch.load would pass such a file on to torch.jit.load.
            if any(name.lower().endswith("constants.pkl") for name in archive.namelist()):
                raise CheckpointError("it is a TorchScript program.")
        if isinstance(source, bytes):
            file.seek(0)
        module = types.ModuleType("restricted")
        vars(module).update(
            Unpickler=unpickler, load=lambda file, **options: unpickler(file, **options).load()
        )
        return torch.load(file, "cpu", module, weights_only=False, mmap=not isinstance(source, bytes))
    except Exception as error:
        raise unreadable(where or source, error) from error


def load_pickle(path: ForeignPath) -> Any:
    try:
        return Unpickler(io.BytesIO(path.read_bytes())).load()
    except Exception as error:
        raise unreadable(path, error) from error


def unreadable(where: object, error: Exception) -> CheckpointError:
    if isinstance(error, FileNotFoundError):
        return CheckpointError(f"{where} is missing, so nothing was changed. Copy the whole checkpoint.")
    cause = (
        error if isinstance(error, CheckpointError) else f"it is damaged ({type(error).__name__}: {error})."
    )
    return CheckpointError(f"Can't read {where}, so nothing was changed: {cause}")
