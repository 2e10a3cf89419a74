"""Python values come back as they were, with no pickle."""

import collections
import enum
import io
import math
import pathlib
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import lockstep
from lockstep import CheckpointError
from lockstep.checkpointing.format import values
from lockstep.checkpointing.format.manifest import DTYPES, from_bytes
from tests.support.checkpoints import Box, names_in

CPU = torch.device("cpu")
VALUES = {
    "keys": {1: "a", "1": "b", (2, None): [], b"k": {}, 2.5: ()},
    "looks like a tag": {"tuple": [1], "float": "nan"},
    "collections": [{1, "a"}, frozenset([2]), collections.Counter("aab"), collections.deque([1], 3)],
    "more": [collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1]), range(1, 9, 2)],
    "numbers": [math.inf, -math.inf, math.nan, -0.0, 5e-324, 2**200, True, 1, 1.0, 2j],
    "text": ["", "\ud800", 'é"\\', b"", b"\x00\xff", bytearray(b"x"), pathlib.Path("a/b")],
    "numpy": [np.arange(6).reshape(2, 3).T, np.float32(0.1), np.array(["ab"]), np.zeros((0, 2)), np.True_],
    "torch": [
        torch.bfloat16,
        CPU,
        torch.Size([2]),
        torch.tensor(3),
        torch.zeros(0, 2),
        torch.eye(3)[1:, ::2],
    ],
    "types": [torch.ones(3).to(dtype) for dtype in DTYPES.values()],
}


def handle_of(strategy, box):
    return strategy.create_checkpoint_handle(strategy.prepare_eval(torch.nn.Linear(1, 1)), box=box)


def shown(value):
    """`repr` tells types, order, -0.0 and NaN apart."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    return [shown(item) for item in value] if type(value) is list else repr(value)


@pytest.mark.parametrize("name", VALUES)
def test_a_value_comes_back_with_its_types(strategy, tmp_path, name):
    box = Box(VALUES[name])
    handle = handle_of(strategy, box)
    handle.save(tmp_path, wait=False)
    box.value = None
    handle.load(tmp_path)
    if name == "collections":
        # A set's order is not part of its value.
        assert [(type(each), each) for each in box.value] == [(type(each), each) for each in VALUES[name]]
    else:
        assert shown(box.value) == shown(VALUES[name])


ATOMS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3) | st.binary(max_size=3)


@settings(
    max_examples=100, derandomize=True, deadline=None, database=None, suppress_health_check=["too_slow"]
)
@given(
    st.recursive(ATOMS, lambda x: st.lists(x) | st.tuples(x, x) | st.dictionaries(ATOMS, x), max_leaves=12)
)
def test_any_nesting_of_plain_values_comes_back(value):
    document = values.encode(value, "value")
    assert repr(values.decode(document.text(), document.tensors, CPU)) == repr(value)


@pytest.mark.parametrize(
    "value",
    [
        print,
        object(),
        enum.IntEnum("Kind", "A").A,
        collections.namedtuple("Pair", "a b")(1, 2),
        np.array([None]),
        torch.eye(2).to_sparse(),
        torch.empty(1, device="meta"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_that_cannot_be_stored_is_refused_by_name_before_any_write(strategy, tmp_path, value):
    with pytest.raises(CheckpointError, match=r"Can't store box\['tools'\]\[1\]: it is a"):
        handle_of(strategy, Box({"tools": [0, value]})).save(tmp_path, wait=False)
    assert names_in(tmp_path) == []


def test_the_deepest_value_that_saves_also_loads(strategy, tmp_path):
    box = Box(1)
    for _ in range(64):
        box.value = collections.OrderedDict(a=box.value)
    handle = handle_of(strategy, box)
    handle.save(tmp_path)
    assert lockstep.read_state_dict(tmp_path, "box") == box.value
    box.value = [box.value]
    with pytest.raises(CheckpointError, match="limit of 64 levels"):
        handle.save(tmp_path)


def test_loading_runs_no_pickle(trainee, tmp_path, monkeypatch):
    trainee.handle.save(tmp_path, 1)
    for name in ["load", "loads", "Unpickler"]:
        monkeypatch.delattr(pickle, name)
    monkeypatch.delattr(torch, "load")
    assert trainee.handle.load(tmp_path) == 1


def test_a_stored_array_of_pickled_objects_is_not_read():
    stream = io.BytesIO()
    np.save(stream, np.array([{}]), allow_pickle=True)
    with pytest.raises(ValueError, match="allow_pickle=False"):
        values.decode(b'{"ndarray":"x"}', {"x": from_bytes(stream.getvalue())}, CPU)
