"""What a manager's save costs in a long series, over what it costs in a short one.

    python benchmarks/series.py --keep 60 500

The model is tiny, so the time is the manager's own. The two series are saved to in turn, once both are full.
"""

import argparse
import statistics
import tempfile
import time

import torch

import lockstep


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--keep", type=int, nargs=2, default=[60, 500])
    parser.add_argument("--rounds", type=int, default=40)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as root, lockstep.create_strategy("local") as strategy:
        handle = strategy.create_checkpoint_handle(strategy.prepare_eval(torch.nn.Linear(2, 2)))
        managers = {keep: lockstep.CheckpointManager(handle, f"{root}/{keep}", keep) for keep in options.keep}
        times: dict[int, list[float]] = {keep: [] for keep in managers}
        full = max(options.keep) + 1
        for step in range(full + options.rounds):
            for keep, manager in managers.items():
                start = time.perf_counter()
                if step >= full - keep - 1:
                    manager.save(step, wait=True)
                times[keep].append(time.perf_counter() - start)
    short, long = (statistics.median(each[full:]) for each in times.values())
    print(f"{1000 * short:.1f} ms and {1000 * long:.1f} ms a save: {long / short:.2f} times")


if __name__ == "__main__":
    main()
