"""Activation memory on each rank with sequence parallelism, over that without.

    python benchmarks/sequence_memory.py

Each case runs one micro-batch of a Llama through the usual loop, on CPU ranks. It counts the bytes of
every tensor that an operation creates, until it is freed. That includes the exchange buffers, but not a
kernel's own scratch space.

- held: what the forward pass leaves allocated for the backward pass;
- peak: the most that the forward and backward passes have allocated at one time.

Weights, optimizer state and accumulated gradients exist before the measured pass, and are not counted.
"""

import argparse
import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from transformers import LlamaConfig, LlamaForCausalLM

import lockstep
from lockstep.pytree import tensors_in

TARGET = 0.6
CASES = {
    "plain": {},
    "activation checkpointing": {"checkpointing": True},
    "padding mask": {"padded": True},
    "padding mask and checkpointing": {"padded": True, "checkpointing": True},
}


class Allocations(TorchDispatchMode):
    """The profiler would miss the buffers that gloo's threads free."""

    def __init__(self):
        super().__init__()
        self.peak = 0
        self._sizes = weakref.WeakKeyDictionary()

    @property
    def live(self):
        return sum(self._sizes.values())

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for storage in storages(result) - storages((args, kwargs)):
            self._sizes[storage] = storage.nbytes()
        self.peak = max(self.peak, self.live)
        return result


def storages(value):
    return {tensor.untyped_storage() for tensor in tensors_in(value)}


def measure(args, size, *, checkpointing=False, padded=False):
    """This rank's held and peak bytes."""
    config = LlamaConfig(
        vocab_size=args.vocabulary,
        hidden_size=args.width,
        intermediate_size=args.width * 11 // 4,
        num_hidden_layers=args.layers,
        num_attention_heads=8,
        num_key_value_heads=4,
        max_position_embeddings=args.length,
        use_cache=False,
    )
    options = {"sequence_parallel_size": size, "activation_checkpointing": checkpointing}
    with lockstep.create_strategy(args.strategy, device="cpu", seed=0, **options) as strategy:
        model, _ = strategy.prepare(LlamaForCausalLM(config), lambda m: torch.optim.SGD(m.parameters()))
        ids = torch.randint(args.vocabulary, (args.length,))
        row = {"input_ids": ids, "labels": ids}
        if padded:
            row["attention_mask"] = (torch.arange(args.length) < args.length * 9 // 10).long()
        loader = strategy.prepare_loader(DataLoader([row] * 3))
        batches = iter(next(strategy.accumulate(loader, weight=lockstep.count_tokens, steps=3)))
        # The first micro-batch allocates the gradients.
        strategy.backward(model(**next(batches)).loss, model)
        batch = next(batches)
        with Allocations() as allocations:
            loss = model(**batch).loss
            held = allocations.live
            strategy.backward(loss, model)
    return held, allocations.peak


def busiest_rank(args, size, case):
    ranks = lockstep.launch(lambda: measure(args, size, **case), size)
    return [max(column) for column in zip(*ranks, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--strategy", default="ddp")
    parser.add_argument("--size", type=int, default=2, help="ranks that share the sequence")
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--vocabulary", type=int, default=2048)
    args = parser.parse_args()

    print(f"| case | measure | N=1, MiB | N={args.size}, MiB | ratio |\n|---|---|---|---|---|")
    for name, case in CASES.items():
        alone, shared = (busiest_rank(args, size, case) for size in (1, args.size))
        for label, before, after in zip(["held", "peak"], alone, shared, strict=True):
            print(f"| {name} | {label} | {before / 2**20:.1f} | {after / 2**20:.1f} | {after / before:.2f} |")
    print(f"\nThe target at N=2 is a ratio of at most {TARGET}.")


if __name__ == "__main__":
    main()
