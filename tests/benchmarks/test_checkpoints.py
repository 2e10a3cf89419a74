import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "checkpoints.py"


@pytest.mark.full
@pytest.mark.skipif(sys.platform != "linux", reason="The benchmark empties the page cache as Linux does.")
def test_the_benchmark_reports_a_ratio_for_each_target_and_leaves_no_files(tmp_path):
    options = ["--sizes", "0.1", "--rounds", "1", "--peers", "dcp", "--json", "out.json"]
    ending = subprocess.run([sys.executable, SCRIPT, *options], capture_output=True, text=True, cwd=tmp_path)
    assert ending.returncode == 0, ending.stderr
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    assert len(result["ratios"]) == 6
    assert all(f"| {name} |" in ending.stdout for name in result["ratios"])
    assert [path.name for path in tmp_path.iterdir()] == ["out.json"]


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.skipif(sys.platform != "linux", reason="The benchmark uses /dev/shm.")
def test_the_benchmark_of_snapshots_loses_at_most_one_update_to_each_fault(tmp_path):
    words = [sys.executable, SCRIPT.with_name("snapshots.py"), "--size=0.05", "--rounds=1", "--json=out.json"]
    subprocess.run(words, check=True, cwd=tmp_path)
    faults = json.loads((tmp_path / "out.json").read_text())["faults"]
    assert all(faults[name]["updates lost"] <= 1 for name in ("process", "machine"))
    assert faults["machine"]["ranks"] == 1


@pytest.mark.full
def test_the_benchmark_of_scale_measures_each_contender():
    words = [sys.executable, SCRIPT.with_name("scale.py"), "--jobs", "8x20"]
    ending = subprocess.run(words, capture_output=True, text=True)
    assert ending.returncode == 0, ending.stderr
    assert ending.stdout.count(" s, ") == 10
    assert "bytes a sample" in ending.stdout
