import json
import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "zenflow.py"


@pytest.mark.full
def test_the_benchmark_compares_runs_that_start_alike_and_learn(tmp_path):
    options = ["--size", "tiny", "--steps", "24", "--rounds", "1", "--json", "out.json"]
    ending = subprocess.run([sys.executable, SCRIPT, *options], capture_output=True, text=True, cwd=tmp_path)
    assert ending.returncode == 0, ending.stderr
    results = json.loads((tmp_path / "out.json").read_text())
    assert len(results["ratios"]) == 3
    for name, losses in results["losses"].items():
        assert f"| {name} |" in ending.stdout
        assert losses[0] == pytest.approx(results["losses"]["ZeRO-2 offload"][0], abs=1e-5)
        assert losses[-1] < losses[0]
