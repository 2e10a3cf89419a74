"""`lockstep env`: what is installed here, and what can run."""

import contextlib
import importlib
import importlib.metadata
import json
import os
import platform
import shutil
import sys
from typing import Annotated, Any

import typer

from lockstep.config import Launcher, detect_launcher
from lockstep.errors import ConfigError, require_extra
from lockstep.version import __version__

PACKAGES = ("torch", "accelerate", "deepspeed", "transformers", "ray", "safetensors", "fsspec", "s3fs")
CAN_RUN = "can run"


def show_environment(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for programs.")] = False,
) -> None:
    """Show versions, devices, the launcher, and which backends can run here."""
    # DeepSpeed prints as it is imported.
    with contextlib.redirect_stdout(sys.stderr):
        launcher, described = _launcher()
        report = {
            "versions": _versions(),
            "devices": _devices(),
            "launcher": described,
            "backends": _backends(launcher),
        }
    if as_json:
        typer.echo(json.dumps(report, indent=2))
        return
    sections = [
        "\n".join([title.capitalize(), *(f"  {name:<14}{value}" for name, value in rows.items())])
        for title, rows in report.items()
    ]
    typer.echo("\n\n".join(sections))


def _versions() -> dict[str, str]:
    versions = {"lockstep": __version__, "python": platform.python_version()}
    for package in PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = "not installed"
    return versions | {"platform": platform.platform()}


def _devices() -> dict[str, str]:
    import psutil
    import torch
    import torch.distributed as dist

    devices = {"cpu": f"{os.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.1f} GiB"}
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    for index in range(count):
        gpu = torch.cuda.get_device_properties(index)
        devices[f"cuda:{index}"] = f"{gpu.name}, {gpu.total_memory / 2**30:.1f} GiB"
    if not count:
        devices["cuda"] = (
            "no device is visible" if torch.version.cuda else "none: this torch is built without CUDA"
        )
    for transport in ("gloo", "nccl"):
        built = dist.is_available() and dist.is_backend_available(transport)
        devices[transport] = "available" if built else "not in this build of torch"
    return devices


def _launcher() -> tuple[Launcher | None, dict[str, Any]]:
    try:
        launcher = detect_launcher()
    except ConfigError as error:
        return None, {"error": str(error)}
    described: dict[str, Any] = {"name": launcher.name, "rank": launcher.rank, "size": launcher.size}
    for name in ("local_rank", "local_size"):
        described[name] = getattr(launcher, name) if launcher.knows_local_place else "found at start-up"
    if launcher.size > 1:
        described["address"] = (
            f"{launcher.address or '(no MASTER_ADDR)'}:{launcher.port or '(no MASTER_PORT)'}"
        )
    return launcher, described


def _backends(launcher: Launcher | None) -> dict[str, str]:
    import torch.distributed as dist

    if launcher is None:
        shared = "the launcher's variables are broken"
    elif not (dist.is_available() and dist.is_gloo_available()):
        shared = "this torch is built without torch.distributed over gloo"
    else:
        shared = _import_problem("accelerate")
    several = launcher and launcher.size > 1 and f"it is one process, and {launcher.size} ranks were started"
    zero = shared or _deepspeed_problem()
    compiler = shutil.which(os.environ.get("CXX", "c++"))
    problems = {
        "local": several or ("" if launcher else shared),
        "ddp": shared,
        "fsdp": shared or _import_problem("torch.distributed.fsdp"),
        **dict.fromkeys(["zero1", "zero2", "zero3"], zero),
        "compile": "" if compiler else "it needs a C++ compiler: install g++, or set CXX",
    }
    return {name: f"can't run: {problem}" if problem else CAN_RUN for name, problem in problems.items()}


def _deepspeed_problem() -> str:
    try:
        require_extra("deepspeed", "deepspeed", "ZeRO")
    except ConfigError as error:
        return str(error)
    return _import_problem("deepspeed")


def _import_problem(module: str) -> str:
    try:
        importlib.import_module(module)
    except Exception as error:
        return f"importing {module} fails with {type(error).__name__}: {error}"
    return ""
