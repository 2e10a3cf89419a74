"""What each rank of the self-test runs."""

import contextlib
import dataclasses
import functools
import itertools
import math
import secrets
import shutil
import tempfile
import warnings
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from lockstep.checkpointing import read_state_dict
from lockstep.errors import LockstepWarning, RankMismatchError
from lockstep.selftest import jobs, speeds
from lockstep.selftest.jobs import Job, Run, Weights
from lockstep.strategies.registry import create_strategy
from lockstep.transforms.float8 import has_fp8

TOLERANCE = 1e-5
# In bf16 or fp8, a run may be this many times as far from fp32 as one process on the CPU is in that precision.
ROUNDING_FACTORS = {"bf16": 5, "fp8": 2}
SAVED_UPDATE = 2
ZERO = ("zero1", "zero2", "zero3")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Result:
    check: str
    backend: str
    precision: str
    # "passed", "failed" or "skipped".
    verdict: str
    # The largest in any weight, from plain PyTorch on the CPU in fp32.
    difference: float | None = None
    allowed: float | None = None
    detail: str = ""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Report:
    ranks: int
    speeds: speeds.Speeds
    results: list[Result]
    # Whether this rank's first error was a `RankMismatchError`.
    began_with_mismatch: bool = False

    @property
    def passed(self) -> bool:
        return all(result.verdict != "failed" for result in self.results)


@dataclasses.dataclass(frozen=True)
class Check:
    name: str
    backend: str
    # Returns the difference from plain PyTorch, and how much is allowed.
    run: Callable[[], tuple[float, float]]
    precision: str = "fp32"
    needs: str = "torch"


def _distance(found: Weights, expected: Weights) -> float:
    return max(float((found[key] - expected[key]).abs().nan_to_num(math.inf).max()) for key in expected)


class SelfTest:
    """`options` are those of every strategy. The checkpoint goes into a new folder inside `folder`. Collective."""

    def __init__(self, options: dict[str, Any], folder: Path | None) -> None:
        self._options = options
        with create_strategy("ddp", **options) as strategy:
            self._speeds = speeds.measure(strategy.training.comm)
            self._is_coordinator = strategy.is_coordinator()
            self._has_fp8 = all(strategy.allgather_object(has_fp8(strategy.device)))
            self._job = Job(ranks=strategy.size())
            # Machines share no temporary folder, but often the one that they were started in.
            usual = Path(tempfile.gettempdir()) if strategy.local_size() == strategy.size() else Path.cwd()
            name = f"lockstep-selftest-{secrets.token_hex(4)}"
            self._folder: Path = strategy.broadcast_object((folder or usual) / name)
        self._plain = functools.cache(Job.train_plain)

    def run(self) -> Report:
        results, errors = [], list[type[Exception]]()
        try:
            for check in self._checks():
                outcome: dict[str, Any] = {"verdict": "skipped", "detail": f"{check.needs} is not installed"}
                # Each further check would wait for the whole timeout.
                if errors and issubclass(errors[-1], RankMismatchError):
                    outcome["detail"] = "the ranks lost each other in an earlier check"
                elif find_spec(check.needs):
                    try:
                        difference, allowed = check.run()
                        verdict = "passed" if difference <= allowed else "failed"
                        outcome = {"verdict": verdict, "difference": difference, "allowed": allowed}
                    except Exception as error:
                        outcome = {"verdict": "failed", "detail": f"{type(error).__name__}: {error}"}
                        errors.append(type(error))
                results.append(
                    Result(check=check.name, backend=check.backend, precision=check.precision, **outcome)
                )
        finally:
            if self._is_coordinator:
                shutil.rmtree(self._folder, ignore_errors=True)
        is_echo = bool(errors) and issubclass(errors[0], RankMismatchError)
        return Report(
            ranks=self._job.ranks, speeds=self._speeds, results=results, began_with_mismatch=is_echo
        )

    def _checks(self) -> Iterator[Check]:
        job, partial = self._job, functools.partial
        for backend in ["local"] * (job.ranks == 1) + ["ddp", "fsdp", *ZERO]:
            needs = "deepspeed" if backend in ZERO else "torch"
            yield Check("training", backend, partial(self._train, backend, job), needs=needs)
            yield Check("training", backend, partial(self._train_rounded, backend, "bf16"), "bf16", needs)
        llama = dataclasses.replace(job, model=jobs.llama)
        regrouped = dataclasses.replace(llama, max_tokens=2 * jobs.LENGTH)
        for name, run in {
            "fused loss": partial(self._train, "fsdp", llama, fused_loss=True),
            "packing": partial(self._train, "fsdp", dataclasses.replace(llama, collate=jobs.pack)),
            "max_tokens": partial(self._train, "fsdp", regrouped),
            "max_tokens, fused loss": partial(self._train, "ddp", regrouped, fused_loss=True),
            "selective checkpointing": partial(
                self._train, "fsdp", llama, activation_checkpointing="selective"
            ),
        }.items():
            yield Check(name, run.args[0], run, needs="transformers")
        if job.ranks % 2 == 0:
            split = partial(self._train, "ddp", llama, tensor_parallel_size=2)
            yield Check("tensor parallelism", "ddp", split, needs="transformers")
            stages = partial(self._train, "ddp", llama, pipeline_parallel_size=2)
            yield Check("pipeline parallelism", "ddp", stages, needs="transformers")
            hybrid = {"shard_size": job.ranks // 2, "sync_each_batch": True}
            yield Check("HSDP", "fsdp", partial(self._train, "fsdp", job, fsdp_config=hybrid))
        buckets = {"zero_optimization": {"stage": 2, "reduce_bucket_size": 100, "overlap_comm": True}}
        overlapped = partial(self._train, "zero2", job, deepspeed_config=buckets)
        yield Check("overlapped buckets", "zero2", overlapped, needs="deepspeed")
        for backend in ("ddp", "fsdp"):
            yield Check("offloaded", backend, partial(self._train_with_pauses, backend))
        # On a CPU, Inductor would need a C++ compiler, and minutes.
        if self._speeds.device != "CPU":
            options = {"activation_checkpointing": "selective", "tensor_parallel_size": 2 - job.ranks % 2}
            compiled = partial(self._train, "ddp", llama, compile=True, **options)
            yield Check("compile", "ddp", compiled, needs="transformers")
        if self._has_fp8:
            yield Check("training", "fsdp", partial(self._train_rounded, "fsdp", "fp8"), "fp8", "torchao")
        yield Check("background save", "fsdp", self._save)
        other = "zero3" if find_spec("deepspeed") else "ddp"
        yield Check("resume", other, partial(self._resume, other))

    @contextlib.contextmanager
    def _running(self, backend: str, job: Job, **options: Any) -> Iterator[Run]:
        shared = {"device": self._options["device"]} if backend == "local" else self._options
        options |= {"global_batch_size": job.global_batch_size, "micro_batch_size": jobs.BATCH_SIZE}
        with create_strategy(backend, **shared, **options) as strategy:
            yield Run(strategy, job)

    def _train(self, backend: str, job: Job, **options: Any) -> tuple[float, float]:
        with self._running(backend, job, **options) as run:
            return _distance(run.finish(), self._plain(job)[-1]), TOLERANCE

    def _train_with_pauses(self, backend: str) -> tuple[float, float]:
        with self._running(backend, self._job) as run:
            *_, last = (run.weights_while_offloaded() for _ in run.updates())
        return _distance(self._plain(self._job)[-1], last), TOLERANCE

    def _train_rounded(self, backend: str, precision: str) -> tuple[float, float]:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Without compile=True", LockstepWarning)
            difference, _ = self._train(backend, self._job, mixed_precision=precision)
        floor = _distance(self._plain(self._job, precision)[-1], self._plain(self._job)[-1])
        return difference, ROUNDING_FACTORS[precision] * floor

    def _save(self) -> tuple[float, float]:
        """Training goes on during the save, which must still hold the weights of its own update."""
        with self._running("fsdp", self._job) as run:
            list(itertools.islice(run.updates(), SAVED_UPDATE))
            saving = run.handle().save(self._folder, wait=False)
            run.finish()
            saving.result()
        return _distance(read_state_dict(self._folder), self._plain(self._job)[SAVED_UPDATE - 1]), TOLERANCE

    def _resume(self, backend: str) -> tuple[float, float]:
        with self._running(backend, self._job) as run:
            run.handle().load(self._folder)
            return _distance(run.finish(), self._plain(self._job)[-1]), TOLERANCE


def run_selftest(options: dict[str, Any], folder: Path | None) -> Report:
    """Collective."""
    return SelfTest(options, folder).run()
