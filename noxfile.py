"""Lockstep's tasks. `python noxfile.py -s demo` needs only Python: it fetches nox itself."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent

try:
    import nox
except ModuleNotFoundError:
    home = ROOT / ".nox" / "nox"
    python = home / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not python.exists() or subprocess.call([python, "-c", "import nox"], stderr=subprocess.DEVNULL):
        subprocess.check_call([sys.executable, "-m", "venv", home])
        subprocess.check_call([python, "-m", "pip", "install", "--quiet", "nox"])
    sys.exit(subprocess.call([python, "-m", "nox", "--noxfile", __file__, *sys.argv[1:]]))

nox.options.sessions = ["lint", "types", "docs", "tests"]
nox.options.default_venv_backend = "venv"
nox.options.reuse_venv = "yes"

PROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
# The release that the tests run on. Installed first, so that nothing else picks another.
TORCH = "torch==2.13.0"
VISION = ["timm", "torchvision==0.28.0"]
# pytest's exit code where none was selected.
NO_TESTS = 5


def lower_bounds(*requirements: str) -> list[str]:
    return [requirement.partition(",")[0].replace(">=", "==") for requirement in requirements]


EXTRAS = PROJECT["project"]["optional-dependencies"]
ENGINES = [each for each in PROJECT["project"]["dependencies"] if each.startswith(("torch>", "accelerate>"))]
VERSIONS = {
    "oldest": lower_bounds(*ENGINES, *EXTRAS["deepspeed"], *EXTRAS["hf"]),
    "newest": ["torch==2.14.*"],
}


def group(*names: str) -> list[str]:
    return list(nox.project.dependency_groups(PROJECT, *names))


def install(session: nox.Session, extras: str, *groups: str) -> None:
    session.install(TORCH)
    session.install(TORCH, "--editable", f".[{extras}]", *group(*groups))


def shared_environment(session: nox.Session, extras: str, *groups: str) -> str:
    """PyTorch is large, so most sessions share one environment. Returns its Python."""
    home = ROOT / ".nox" / "shared"
    scripts = home / ("Scripts" if os.name == "nt" else "bin")
    if not scripts.exists():
        session.run(sys.executable, "-m", "venv", str(home))
    session.env["PATH"] = f"{scripts}{os.pathsep}{os.environ['PATH']}"
    pip = [str(scripts / "python"), "-m", "pip", "install", "--quiet", "--disable-pip-version-check"]
    session.run(*pip, TORCH, silent=True)
    session.run(*pip, TORCH, "--editable", f".[{extras}]", *group(*groups), silent=True)
    return pip[0]


@nox.session(venv_backend="none")
def demo(session: nox.Session) -> None:
    """Hand one run from DDP to FSDP to ZeRO-3 to tensor parallelism, beside plain PyTorch."""
    python = shared_environment(session, "deepspeed")
    session.run(python, "examples/relay.py", *session.posargs)


@nox.session(venv_backend="none")
def tests(session: nox.Session) -> None:
    """Every feature and backend at least once."""
    python = shared_environment(session, "all", "test")
    session.run(python, "-m", "pytest", "--numprocesses=2", "--dist=worksteal", *session.posargs)


@nox.session(venv_backend="none")
def full(session: nox.Session) -> None:
    """Whole matrices, real launchers and pretrained models. Name a folder of tests to run only its part."""
    python = shared_environment(session, "all", "test", "clouds", "bench", "trackers")
    # Beside a CPU-only PyTorch, torchvision breaks the libraries that import it, so only timm's tests see it.
    vision = ROOT / ".nox" / "vision"
    if not vision.exists():
        session.run(python, "-m", "pip", "install", "--quiet", "--no-deps", f"--target={vision}", *VISION)
    pytest = [python, "-m", "pytest", *session.posargs, "-m"]
    session.run(*pytest, "full and not timm", success_codes=[0, NO_TESTS])
    session.run(*pytest, "timm", env={"PYTHONPATH": str(vision)}, success_codes=[0, NO_TESTS])


@nox.session(venv_backend="none")
def gpu(session: nox.Session) -> None:
    """All tests of the CUDA paths: on this machine's GPUs, or simulated under a CPU-only PyTorch."""
    python = shared_environment(session, "all", "test")
    session.run(python, "-m", "pytest", "tests/gpu", "-m", "", "--require-cuda", *session.posargs)


@nox.session
@nox.parametrize("end", list(VERSIONS), ids=list(VERSIONS))
def versions(session: nox.Session, end: str) -> None:
    """The tests, with the oldest and with the newest supported libraries."""
    session.install(*VERSIONS[end], "--editable", ".[all]", *group("test"))
    session.run("pytest", "--numprocesses=2", "--dist=worksteal", *session.posargs)


@nox.session(venv_backend="none")
def bench(session: nox.Session) -> None:
    """A benchmark by its name, or else one workload through Lockstep and its peers. `-- --help` lists them."""
    python = shared_environment(session, "deepspeed,hf", "bench")
    session.run(python, "-m", "benchmarks", *(session.posargs or ["training"]))


@nox.session(venv_backend="none")
def types(session: nox.Session) -> None:
    python = shared_environment(session, "all", "test", "types")
    session.run(python, "-m", "mypy")


@nox.session
def lint(session: nox.Session) -> None:
    session.install(*group("lint"))
    session.run("ruff", "check", ".")
    session.run("ruff", "format", "--check", ".")
    session.run("lint-imports", "--no-cache")


@nox.session
def docs(session: nox.Session) -> None:
    """The manual and the API reference, as a site in build/site. A broken link fails it."""
    session.install(*group("docs"))
    quiet = {"NO_MKDOCS_2_WARNING": "1", "DISABLE_MKDOCS_2_WARNING": "true"}
    session.run("mkdocs", "build", *session.posargs, env=quiet)


@nox.session(python="3.12")
def ludwig(session: nox.Session) -> None:
    """Train with the real Ludwig."""
    install(session, "deepspeed,hf", "test", "ludwig")
    session.run(
        "pytest",
        "-m",
        "ludwig",
        "tests/integrations/ludwig",
        "tests/internals",
        *session.posargs,
        env={"HF_HUB_OFFLINE": "1"},
    )


@nox.session(reuse_venv=False)
def package(session: nox.Session) -> None:
    """Install a wheel and a git URL with no extras, at the lower bounds, and run the example elsewhere."""
    folder = Path(session.create_tmp()).resolve()
    shutil.copy(ROOT / "examples" / "finetune.py", folder)
    session.run("pip", "wheel", "--quiet", "--no-deps", "--wheel-dir", str(folder), ".")
    oldest = lower_bounds(*PROJECT["project"]["dependencies"])
    session.install(str(next(folder.glob("*.whl"))), *oldest)
    example = ["python", "finetune.py", "--steps", "3", "--strategy"]
    with session.chdir(folder):
        session.run("python", "-c", "import importlib.resources as r; r.read_text('lockstep', 'py.typed')")
        session.run(*example, "local", "--checkpoints", "run")
        session.run(*example, "ddp", "--ranks", "2")
        session.run(
            *example, "fsdp", "--ranks", "2", "--checkpoints", "run", "--steps", "6", "--export", "out"
        )
        session.run("lockstep", "checkpoint", "verify", "run")
        refusal = session.run(*example, "zero2", success_codes=[1], silent=True)
        if 'pip install ".[deepspeed]"' not in str(refusal):
            session.error(f"Without DeepSpeed, zero2 must give the install command, but said: {refusal}")
        session.install("--force-reinstall", "--no-deps", f"git+{ROOT.resolve().as_uri()}")
        session.run(*example, "fsdp", "--ranks", "2")


if __name__ == "__main__":
    nox.main()
