"""What importing the package costs; import-linter checks which way its imports point."""

import subprocess
import sys
from pathlib import Path

import pytest

import lockstep

PACKAGE = Path(lockstep.__file__).parent


def modules_after(code):
    script = f"import sys\ntry:\n    {code}\nfinally:\n    print('\\n', *sys.modules)"
    output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    return {name.partition(".")[0] for name in output.splitlines()[-1].split()}


def test_importing_lockstep_and_asking_for_help_import_no_torch():
    assert "torch" not in modules_after("import lockstep.cli; sys.argv[1:] = ['--help']; lockstep.cli.main()")


def test_a_strategy_imports_no_extra():
    loaded = modules_after("import lockstep; lockstep.create_strategy('fsdp', device='cpu').shutdown()")
    assert not loaded & {"deepspeed", "peft", "ray", "s3fs", "transformers"}


def test_without_deepspeed_zero_gives_the_install_command():
    def run():
        sys.modules["deepspeed"] = None
        with pytest.raises(lockstep.ConfigError, match=r'pip install "\.\[deepspeed\]"'):
            lockstep.create_strategy("zero2")

    lockstep.launch(run, 1)


def test_every_public_name_resolves():
    assert all(getattr(lockstep, name) for name in lockstep.__all__)
    assert (PACKAGE / "py.typed").exists()
