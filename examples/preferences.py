"""Direct preference optimisation: a trained policy and a frozen reference, on any backend.

    python examples/preferences.py --strategy zero3 --ranks 2

The pairs are made by rule: a passage of Python's help text is preferred to the same passage in capitals.
"""

import argparse
import copy
from pydoc_data.topics import topics

import torch
from finetune import ByteTransformer, positive
from torch.nn import functional as F
from torch.utils.data import DataLoader

import lockstep

LENGTH = 32
BETA = 0.1


def build_pairs(count: int) -> list[dict]:
    text = " ".join(topics["types"].split()).encode("ascii", "ignore")
    passages = [text[start : start + LENGTH] for start in range(0, count * LENGTH, LENGTH)]
    sides = [{"chosen": passage, "rejected": passage.upper()} for passage in passages]
    return [{side: {"input_ids": torch.tensor(list(text))} for side, text in pair.items()} for pair in sides]


def margin(
    strategy: lockstep.DistributedStrategy, policy: torch.nn.Module, reference: torch.nn.Module, batch: dict
) -> torch.Tensor:
    """How much more than the reference the policy prefers the chosen text."""
    chosen, rejected = (
        (strategy.log_probs(policy, batch[side]) - strategy.log_probs(reference, batch[side])).sum(dim=1)
        for side in ("chosen", "rejected")
    )
    return BETA * (chosen - rejected)


def main(strategy_name: str) -> list[float]:
    with lockstep.create_strategy(strategy_name, global_batch_size=16, seed=0) as strategy:
        policy = ByteTransformer(LENGTH, width=32, layers=2)
        reference = strategy.prepare_eval(copy.deepcopy(policy))
        policy, optimizer = strategy.prepare(policy, lambda m: torch.optim.AdamW(m.parameters(), lr=1e-3))
        pairs = build_pairs(200)
        training = strategy.prepare_loader(DataLoader(pairs[:175], batch_size=4, shuffle=True))
        held_out = strategy.prepare_loader(DataLoader(pairs[175:], batch_size=4))

        losses = []
        for window in strategy.progress(strategy.accumulate(training)):
            for batch in window:
                strategy.backward(-F.logsigmoid(margin(strategy, policy, reference, batch)).mean(), policy)
            losses.append(strategy.step(optimizer, max_grad_norm=1.0).loss)
            strategy.zero_grad(optimizer)
            strategy.print(f"update {len(losses):2d}  loss {losses[-1]:.5f}")

        with torch.no_grad():
            margins = torch.cat(
                [strategy.gather_for_metrics(margin(strategy, policy, reference, b)) for b in held_out]
            )
        strategy.print(
            f"The policy prefers the chosen text in {int((margins > 0).sum())} of {len(margins)} new pairs."
        )
        return losses


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--strategy", default="accelerate")
    parser.add_argument("--ranks", type=positive, help="start this many ranks here, in place of a launcher")
    arguments = parser.parse_args()
    if arguments.ranks:
        lockstep.launch(main, arguments.ranks, arguments.strategy)
    else:
        main(arguments.strategy)
