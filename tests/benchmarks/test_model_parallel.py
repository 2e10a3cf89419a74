import subprocess
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "model_parallel.py"


@pytest.mark.full
def test_the_benchmark_has_a_row_for_each_kind_and_its_peers_agree():
    options = "--tiny --sizes 2 --backends fsdp --precisions fp32 --simulated-ranks 64 --updates 6"
    ending = subprocess.run([sys.executable, SCRIPT, *options.split()], capture_output=True, text=True)
    assert ending.returncode == 0, ending.stderr
    assert [ending.stdout.count(f"\n| {kind} ") for kind in ("tensor", "expert", "pipeline")] == [3, 4, 4]
