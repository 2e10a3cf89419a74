"""Other projects' real files, where a folder of them lies beside the checkout."""

import csv
import math
import warnings

import pytest
import torch
from torch.utils.data import DataLoader

import lockstep
from lockstep import ConfigError, load_config
from tests.support import ROOT, models
from tests.support.parity import Job, Run, assert_matches, distance, train_plain
from tests.support.ranks import backend_of

FOLDER = ROOT.parent / "shared" / "configs"
if not (FOLDER / "expected.tsv").exists():
    pytest.skip(f"There are no config files in {FOLDER}.", allow_module_level=True)

ROWS = list(csv.DictReader((FOLDER / "expected.tsv").read_text().splitlines(), delimiter="\t"))
LOADABLE = [row for row in ROWS if row["backend"] != "other"]
# ZenFlow is another algorithm, and has tests of its own.
ORDINARY = [row for row in LOADABLE if "zenflow" not in (FOLDER / row["file"]).read_text()]
RATE = 1e-3
UPDATES = 4


def name_of(row):
    return row["file"]


@pytest.mark.parametrize("row", LOADABLE, ids=name_of)
def test_a_real_file_means_what_its_label_says(row):
    config = load_config(FOLDER / row["file"])
    assert (config.backend, config.zero_stage, config.mixed_precision) == (
        row["backend"],
        None if row["zero_stage"] == "-" else int(row["zero_stage"]),
        row["precision"].replace("auto", "no"),
    )
    assert config.offload_optimizer == (row["offload_optimizer"] == "yes")
    assert config.offload_parameters == (row["offload_param"] == "yes")
    if row["precision"] == "auto":
        assert load_config(FOLDER / row["file"], mixed_precision="bf16").mixed_precision == "bf16"


@pytest.mark.parametrize("row", [row for row in ROWS if row not in LOADABLE], ids=name_of)
def test_a_real_file_gets_tensor_parallelism_and_is_refused_context_parallelism(row):
    if "autotp" in row["file"]:
        config = load_config(FOLDER / row["file"])
        assert (config.tensor_parallel_size, config.zero_stage) == (2, int(row["zero_stage"]))
    else:
        with pytest.raises(ConfigError, match="cp_size=2 asks for context parallelism"):
            load_config(FOLDER / row["file"])


@pytest.mark.parametrize("path", sorted(FOLDER.parent.glob("more-configs/*-*")), ids=lambda path: path.name)
def test_a_real_file_with_stray_keys_or_other_ways_to_communicate_loads(path):
    assert load_config(path).backend in ("ddp", "fsdp", "deepspeed")


def job_for(config):
    batch = config.global_batch_size or 2 * 2 * config.gradient_accumulation_steps
    return Job(
        build=models.tiny_gpt2,
        optimizer=lambda model: torch.optim.AdamW(model.parameters(), lr=RATE),
        rows=models.token_rows(batch),
        global_batch_size=batch,
        epochs=UPDATES,
        max_grad_norm=config.max_grad_norm,
    )


def train_as_the_file_says(path):
    warnings.simplefilter("ignore", lockstep.LockstepWarning)
    with lockstep.create_strategy(path, device="cpu", timeout=120) as strategy:
        job, blocks = job_for(strategy.config), strategy.config.deepspeed
        recipe = None if blocks and blocks.optimizer else job.optimizer
        model, optimizer = strategy.prepare(job.build(), recipe, RATE)
        scheduler = None
        if blocks and blocks.scheduler:
            lengths = {"warmup_num_steps": 2, "total_num_steps": 20}
            left_open = {key: n for key, n in lengths.items() if blocks.scheduler.params.get(key) == "auto"}
            scheduler = strategy.create_scheduler(optimizer, **left_open)
        loader = strategy.prepare_loader(DataLoader(job.rows, batch_size=job.batch_size))
        results = []
        # Under fp16, updates are skipped until the loss scale has come down.
        for _ in range(UPDATES + 20):
            if len(results) == UPDATES:
                break
            for window in strategy.accumulate(loader, weight=job.weight):
                for batch in window:
                    strategy.backward(job.loss(model, batch), model)
                result = strategy.step(optimizer)
                strategy.zero_grad(optimizer)
                if not result.skipped:
                    results.append(result)
                    if scheduler:
                        scheduler.step()
        losses, norms = [float(r.loss) for r in results], [float(r.grad_norm) for r in results]
        return backend_of(strategy, model), Run(strategy.full_state_dict(model), losses, norms)


@pytest.mark.also_freed
@pytest.mark.parametrize(
    "row",
    [pytest.param(row, marks=pytest.mark.full if n % 3 else ()) for n, row in enumerate(ORDINARY)],
    ids=name_of,
)
def test_a_real_file_trains_a_transformer_on_two_ranks(row):
    path = FOLDER / row["file"]
    backend, run = lockstep.launch(train_as_the_file_says, 2, path)[0]
    assert backend == (f"zero{row['zero_stage']}" if row["backend"] == "deepspeed" else row["backend"])
    job = job_for(load_config(path))
    if row["precision"] in ("no", "auto"):
        if "transformers-ds_config" in row["file"]:
            from deepspeed.runtime.lr_schedules import WarmupLR

            job.optimizer = lambda model: torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=0.0)
            job.scheduler = lambda optimizer: WarmupLR(optimizer, 0.0, RATE, warmup_num_steps=2)
        assert_matches(run, job)
    else:
        # bf16 has 8 bits of precision, and fp16 more.
        assert math.isclose(run.losses[0], train_plain(job).losses[0], rel_tol=2**-8)
        assert len(run.losses) == UPDATES
        assert run.losses[-1] < run.losses[0]
        assert 0 < distance(run.weights, job.build().state_dict()) < 2 * UPDATES * RATE
