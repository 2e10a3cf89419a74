"""Each benchmark runs at its smallest size, through the command."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest

from tests.support import ROOT, gpus

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(sys.platform != "linux", reason="The benchmarks use /proc, /dev/shm and fork."),
]


@pytest.fixture
def run(tmp_path):
    def run(words, code=0):
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        command = [sys.executable, "-m", "benchmarks", *words.split()]
        ending = subprocess.run(
            command, capture_output=True, text=True, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path}
        )
        assert ending.returncode == code, ending.stderr
        return ending.stderr if code else ending.stdout

    return run


def rows(output, first):
    """The other cells of each table row that begins with the cell `first`."""
    table = [line[2:-2].split(" | ") for line in output.splitlines() if line.startswith("| ")]
    return [cells[1:] for cells in table if cells[0] == first]


def number(cell):
    return float(cell.split()[0])


def test_the_command_lists_each_benchmark(run):
    names = [path.stem.replace("_", "-") for path in (ROOT / "benchmarks").glob("[!_]*.py")]
    assert names
    assert set(names) <= set(run("").split())


def test_an_unknown_word_in_a_list_is_refused_with_the_choices(run):
    assert "zero1" in run("overhead --backends ddp,zero9", code=2)


def test_checkpoints_reports_each_ratio_and_leaves_no_files(run, tmp_path):
    output = run("checkpoints --sizes 0.1 --rounds 1 --json out.json")
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    assert len(result["ratios"]) == 6
    assert all(f"| {name} |" in output for name in result["ratios"])
    assert list(result["medians"]) == ["floor", "lockstep", "dcp", "deepspeed", "accelerate", "fabric"]
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]


def test_collectives_counts_one_all_reduce_of_each_gradient(run):
    [[_, _, megabytes, _]] = rows(run("collectives --backends ddp --ranks 8"), "ddp")
    # Two blocks of seven square matrices, and two more for the vocabulary.
    expected = 4 * 16 * 1024**2 / 1e6
    assert [*map(float, megabytes.split(" / "))] == pytest.approx([expected] * 2, abs=0.1)


def test_less_work_has_each_part_and_its_losses_agree(run):
    output = run("less-work --tiny --updates 2 --rounds 1")
    assert rows(output, "Accelerate")[0][0] == "1.00 (1.00 to 1.00)"
    ways = ("group_by_length", "batch_rebalance", "flattened")
    assert max(number(rows(output, f"Trainer, {way}")[0][1]) for way in ways) == 1
    for name in ("Lockstep, both options, fsdp", "SFTTrainer under Lockstep, ddp", "16 tokens, 256 words"):
        assert number(rows(output, name)[0][-1]) > 0


def test_rollouts_has_each_part_and_its_losses_agree(run):
    output = run("rollouts --tiny --updates 1 --rounds 1")
    for name in ("TRL under Lockstep, ddp", "Lockstep's loop, fsdp", "16 tokens, 256 words"):
        assert number(rows(output, name)[0][-1]) > 0


def test_regrouping_levels_the_ranks_of_a_large_job(run):
    [[_, _, before, after]] = rows(run("regrouping --ranks 8,64 --rounds 1"), "64")
    assert number(after) < 1.1 < number(before)


def test_model_parallel_has_a_row_for_each_kind_and_its_peers_agree(run):
    output = run(
        "model-parallel --tiny --sizes 2 --backends fsdp --precisions fp32 --simulated-ranks 64 --updates 6"
    )
    assert [output.count(f"\n| {kind} ") for kind in ("tensor", "expert", "pipeline")] == [3, 4, 4]


def test_overhead_compares_with_both_peers(run):
    output = run("overhead --backends fsdp,zero2 --updates 1 --rounds 1")
    for backend in ("fsdp", "zero2"):
        [[over_bare, over_accelerate]] = rows(output, backend)
        assert min(number(over_bare), number(over_accelerate)) > 0
    for name in ("a new accumulate for each update", "a prepared loader"):
        assert number(rows(output, name)[0][0]) > 0


@pytest.mark.skipif(not gpus.IS_SIMULATED, reason="It needs two devices.")
def test_offloaded_frees_the_device_and_gathers_each_weight_once(run):
    (_, left, *times), ratios = rows(run("offloaded --tiny --backends fsdp --rounds 1"), "fsdp")
    assert float(left.removesuffix("%")) < 1
    assert min(map(number, times)) > 0
    assert ratios == ["1.000", "1.000"]


@pytest.mark.skipif(not gpus.IS_SIMULATED, reason="The case is sized for the simulated device.")
def test_plan_gives_the_predicted_peak_over_the_measured_one(run):
    [[cell]] = rows(run("plan weights --backends ddp"), "weights")
    assert number(cell) == pytest.approx(1, abs=0.15)


def test_recipes_finds_muon_split_between_the_ranks(run):
    output = run("recipes --tiny --backends fsdp --ranks 2 --rounds 1")
    [[state, work, _]] = rows(output, "fsdp")
    assert [number(state), number(work)] == pytest.approx([0.5, 0.5], abs=0.05)
    assert all(number(rows(output, workers)[0][0]) > 0 for workers in ("0", "2"))


def test_scale_measures_each_contender(run):
    output = run("scale --tiny")
    assert output.count(" s, ") == 10
    assert "bytes a sample" in output


def test_sequence_memory_finds_that_two_ranks_hold_about_half(run):
    held, _ = rows(run("sequence-memory --length 256 --width 64 --layers 2"), "plain")
    assert number(held[-1]) == pytest.approx(0.5, abs=0.1)


def test_series_times_both_lengths_and_leaves_no_files(run, tmp_path):
    output = run("series --keep 2,4 --rounds 2")
    assert rows(output, "2")[0][1] == "1.00"
    assert number(rows(output, "4")[0][0]) > 0
    assert not list(tmp_path.iterdir())


@pytest.mark.timeout(900)
def test_snapshots_loses_at_most_one_update_to_each_fault(run, tmp_path):
    run("snapshots --size 0.05 --rows 64 --rounds 1 --json out.json")
    faults = json.loads((tmp_path / "out.json").read_text())["faults"]
    assert all(faults[name]["updates lost"] <= 1 for name in ("process", "machine"))
    assert faults["machine"]["ranks"] == 1


def test_start_up_memory_measures_each_way_to_build(run, tmp_path):
    run("start-up-memory --ranks 2 --width 128 --layers 2 --json out.json")
    growth = json.loads((tmp_path / "out.json").read_text())["growth"]
    assert [list(each) for each in growth.values()] == [["fsdp", "zero3"]] * 4
    assert min(growth["outside init_context"].values()) > 0.5


def test_training_runs_each_library_to_the_same_losses(run, tmp_path):
    output = run("training --preset cpu --tiny --rounds 1 --updates 1 --only ddp|fsdp|zero2 --output out")
    record = json.loads((tmp_path / "out" / "results.json").read_text())
    assert [len(rows(output, backend)) for backend in ("ddp", "fsdp", "zero2")] == [5, 4, 3]
    assert all(row["loss_difference"] < 1e-4 and row["load"] > 0 for row in record["rows"])
    assert (tmp_path / "out" / "results.png").exists() == bool(importlib.util.find_spec("matplotlib"))


def test_zenflow_compares_runs_that_start_alike_and_learn(run, tmp_path):
    output = run("zenflow --size tiny --steps 24 --rounds 1 --json out.json")
    results = json.loads((tmp_path / "out.json").read_text())
    assert len(results["ratios"]) == 3
    for name, losses in results["losses"].items():
        assert f"| {name} |" in output
        assert losses[0] == pytest.approx(results["losses"]["ZeRO-2 offload"][0], abs=1e-5)
        assert losses[-1] < losses[0]


def test_monitoring_adds_no_collective_and_counts_the_formulas_operations(run):
    output = run("monitoring --backends zero2 --updates 2")
    [[*_, collectives, operations]] = rows(output, "zero2")
    assert len(set(collectives.split(" / "))) == 1
    assert [number(operations), number(rows(output, "pipeline parallel")[0][0])] == pytest.approx(
        [1, 1], 0.01
    )
