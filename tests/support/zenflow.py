"""One small job, run by native DeepSpeed and by Lockstep from the same file."""

import contextlib
import dataclasses
import os
from collections.abc import Callable

import torch
from torch.utils.data import DataLoader, default_collate

import lockstep
from tests.support import ROOT, models, parity

SHARED_FILE = ROOT.parent / "shared/configs/deepspeed/deepspeedexamples-zf_config.json"
EPOCH = 6


def file(stage=2, top=None, zero=None, **zenflow):
    return {
        "zero_optimization": {
            "stage": stage,
            "offload_optimizer": {"device": "cpu"},
            "zenflow": {"topk_ratio": 0.3, "update_interval": 3} | zenflow,
        }
        | (zero or {}),
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-2, "weight_decay": 0.1}},
        "gradient_clipping": 0.0,
    } | (top or {})


def rounded_mlp():
    """Weights that bf16 holds exactly."""
    return models.mlp().bfloat16().float()


def loss_of(model, batch):
    dtype = next(model.parameters()).dtype
    return torch.nn.functional.mse_loss(model(batch[0].to(dtype)).float(), batch[1])


def slowing(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)


@dataclasses.dataclass
class Case:
    file: dict
    steps: int = 14
    # Samples for each rank in one update, and in one of Lockstep's micro-batches.
    batch: int = 4
    micro_batch: int | None = None
    scheduler: Callable | None = None

    def rows(self, ranks):
        return models.regression_rows(EPOCH * self.batch * ranks)


@dataclasses.dataclass
class Run:
    weights: list = dataclasses.field(default_factory=list)
    full_updates: list = dataclasses.field(default_factory=list)
    results: list = dataclasses.field(default_factory=list)

    def note(self, model, is_full):
        # The working weights, which are all that native DeepSpeed shows.
        self.weights.append({key: value.detach().float().clone() for key, value in model.named_parameters()})
        self.full_updates.append(is_full)


def distance(one, other):
    return max(parity.distance(a, b) for a, b in zip(one.weights, other.weights, strict=True))


def strategy_for(config, **options):
    return lockstep.create_strategy(
        "deepspeed", deepspeed_config=config, device="cpu", timeout=240, **options
    )


class Loop:
    """The design's loop, which can be stopped and continued."""

    def __init__(self, strategy, case):
        self.strategy = strategy
        self.model, self.optimizer = strategy.prepare(rounded_mlp())
        self.scheduler = case.scheduler and case.scheduler(self.optimizer)
        self.steps = case.batch // (case.micro_batch or case.batch)
        rows = case.rows(strategy.size())
        self.loader = strategy.prepare_loader(DataLoader(rows, batch_size=case.batch // self.steps))
        self.handle = strategy.create_checkpoint_handle(
            self.model, optimizer=self.optimizer, scheduler=self.scheduler, loader=self.loader
        )

    def run(self, steps):
        strategy, run = self.strategy, Run()
        while len(run.results) < steps:
            for window in strategy.accumulate(self.loader, steps=self.steps):
                for batch in window:
                    strategy.backward(loss_of(self.model, batch), self.model)
                run.results.append(strategy.step(self.optimizer))
                strategy.zero_grad(self.optimizer)
                if self.scheduler:
                    self.scheduler.step()
                run.note(self.model, run.results[-1].full_update)
                if len(run.results) == steps:
                    break
        return run


def train(case):
    with strategy_for(case.file) as strategy:
        return Loop(strategy, case).run(case.steps)


def start_native(case, *, repaired=True):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    os.environ["LOCAL_SIZE"] = os.environ["WORLD_SIZE"]
    model = rounded_mlp()
    with columns_read_as_columns() if repaired else contextlib.nullcontext():
        engine, *_ = deepspeed.initialize(
            model=model,
            model_parameters=model.parameters(),
            config=case.file | {"train_micro_batch_size_per_gpu": case.batch},
            # It takes an epoch's length from these.
            training_data=case.rows(int(os.environ["WORLD_SIZE"])),
            lr_scheduler=case.scheduler,
        )
    return engine


@contextlib.contextmanager
def columns_read_as_columns():
    """An optimizer built inside takes its flat buffer apart with the inverse of what put it together."""
    from deepspeed.runtime.zenflow.zenflow_stage_1_and_2 import ZenFlowZeroOptimizer

    original = ZenFlowZeroOptimizer.__init__

    def build(self, *args, **kwargs):
        def take_apart(group):
            members = self.bit16_groups[group]
            for member, view in zip(members, self.unflatten(self.bit16_groups_flat[group], members)):  # noqa: B905
                member.data = view.data

        self._update_model_bit16_weights = take_apart
        original(self, *args, **kwargs)

    ZenFlowZeroOptimizer.__init__ = build
    try:
        yield
    finally:
        ZenFlowZeroOptimizer.__init__ = original


def turn_flags_before_the_prologue(optimizer):
    prologue = optimizer.backward_prologue

    def turned():
        optimizer.zenflow_state ^= 1
        prologue()
        # The engine turns it again.
        optimizer.zenflow_state ^= 1

    optimizer.backward_prologue = turned


def select_without_vectors(optimizer):
    select = optimizer.update_selected_channels

    def select_among_matrices(bucket, size, dtype):
        members = [optimizer.bit16_groups[group][at] for group, at, _ in optimizer.ipg_buckets[dtype].params]
        parts = bucket.split([member.numel() for member in members])
        matrices = [part for part, member in zip(parts, members, strict=True) if member.ndim == 2]
        select(torch.cat([bucket[:0], *matrices]), size, dtype)

    optimizer.update_selected_channels = select_among_matrices


def make_the_host_punctual(optimizer):
    """Its overlapped step is a race with the next steps. Here the host always wins it."""
    submit, wait = optimizer.zenflow_cpu_optimizer_step, optimizer._wait_for_optimizer_process
    optimizer.zenflow_cpu_optimizer_step = lambda *args: (submit(*args), wait())
    optimizer._wait_for_optimizer_process = lambda: None


def train_native(case, *, repaired=True):
    """DeepSpeed's own `forward`, `backward` and `step`. The repairs are those of docs/zenflow.md."""
    engine, run = start_native(case), Run()
    optimizer = engine.optimizer
    if repaired:
        select_without_vectors(optimizer)
    if engine.auto_update and repaired:
        turn_flags_before_the_prologue(optimizer)
    if engine.overlap_step:
        make_the_host_punctual(optimizer)
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    rows = case.rows(ranks)
    for step in range(case.steps):
        first = (step % EPOCH * ranks + rank) * case.batch
        loss = loss_of(engine, default_collate(rows[first : first + case.batch]))
        if repaired:
            # It would step the selected columns at the last step's rate.
            optimizer._sync_selective_optimizer_lr()
        engine.backward(loss, scale_wrt_gas=not engine.auto_update)
        is_full = bool(engine.is_gradient_accumulation_boundary())
        engine.step()
        if is_full and repaired:
            optimizer._offload_accumulated_param_ids.clear()
            optimizer._offload_partition_only_param_ids.clear()
        run.note(engine.module, is_full)
    if engine.overlap_step:
        optimizer.process.kill()
    return run


def each(function, cases, ranks):
    """Rank 0's results by name, from one launch."""
    return lockstep.launch(lambda: {name: function(case) for name, case in cases.items()}, ranks)[0]


def forget_adam_kernel():
    """A forked rank inherits the one that an earlier test has loaded."""
    from deepspeed.ops.op_builder.builder import OpBuilder

    from lockstep.internals import deepspeed_adam

    deepspeed_adam.load_kernel.cache_clear()
    OpBuilder._loaded_ops.clear()
