"""Objects between a few ranks, at a cost that doesn't grow with the job."""

import pickle
from collections.abc import Mapping
from typing import Any

import torch

from lockstep.ranks import pickling
from lockstep.ranks.communicator import Communicator


def exchange_with(comm: Communicator, values: Mapping[int, Any]) -> dict[int, Any]:
    """Send each rank in `values` its entry, and return what each of them sent here. Collective."""
    sent = {
        rank: torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        for rank, value in values.items()
        if rank != comm.rank
    }
    if comm.size == 1:
        return dict(values)
    sizes = {rank: torch.tensor([len(payload)], device="cpu") for rank, payload in sent.items()}
    theirs = {rank: torch.empty_like(size) for rank, size in sizes.items()}
    comm.send_and_receive(list(sizes.items()), list(theirs.items()))
    arrived = {rank: sent[rank].new_empty(int(size)) for rank, size in theirs.items()}
    comm.send_and_receive(list(sent.items()), list(arrived.items()))
    return {
        rank: pickling.loads(arrived[rank].numpy().data, comm.device) if rank in arrived else value
        for rank, value in values.items()
    }
