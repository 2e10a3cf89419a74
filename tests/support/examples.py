"""Running the scripts in `examples/`."""

import subprocess
import sys

from tests.support import ROOT

EXAMPLES = ROOT / "examples"


def run_script(name, *arguments):
    return subprocess.run(
        [sys.executable, EXAMPLES / name, *map(str, arguments)], capture_output=True, text=True
    )
