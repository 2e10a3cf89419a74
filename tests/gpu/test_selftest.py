"""`lockstep selftest` on CUDA."""

import json
import subprocess
import sys

import pytest

from tests.support import gpus
from tests.support.selftest import assert_all_passed


@pytest.mark.full
@pytest.mark.parametrize("flags", [[], ["--ranks", "1"]], ids=["every device", "one"])
def test_it_passes_on_this_machines_devices(flags):
    command = [sys.executable, "-m", "lockstep", "selftest", "--json", *flags]
    report = json.loads(subprocess.run(command, env=gpus.environment(), stdout=subprocess.PIPE).stdout)
    assert_all_passed(report, 1 if flags else gpus.count())
    assert report["speeds"]["device"] != "CPU"
