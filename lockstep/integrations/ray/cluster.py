"""A Ray cluster that stays on this machine."""

import contextlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lockstep.environment import changed_environment
from lockstep.errors import ConfigError, require_extra
from lockstep.internals.ray import node_on_loopback, token_variables
from lockstep.ranks.network import LOOPBACK_INTERFACE

PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": LOOPBACK_INTERFACE,
}


@contextlib.contextmanager
def local_cluster(*, runtime_env: Mapping[str, Any] | None = None, **init_arguments: Any) -> Iterator[Any]:
    """A context with a new Ray cluster on 127.0.0.1. Not collective: the driver enters it.

    Unlike a plain `ray.init()`, it never joins a running cluster, sends no usage statistics, and does not
    ask the clouds' metadata addresses where it runs.

    Args:
        runtime_env: As for `ray.init`.
        **init_arguments: Its other arguments.

    Raises:
        ConfigError: Ray is not installed, an address is given, or this process is already connected.
    """
    require_extra("ray", "ray", "A local Ray cluster")
    import ray

    if "address" in init_arguments or ray.is_initialized():
        raise ConfigError(
            "local_cluster starts a new Ray cluster, but was given an address or found this process "
            "connected to one. To use an existing cluster, call ray.init(address) in its place."
        )
    for_workers = dict(runtime_env or {})
    for_workers["env_vars"] = {"HOME": os.path.expanduser("~"), **for_workers.get("env_vars", {})}
    with tempfile.TemporaryDirectory(prefix="lockstep-ray-") as home, node_on_loopback():
        # Ray asks the metadata addresses unless it finds this file. Only its own services get this home.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        try:
            with changed_environment(PRIVATE | token_variables() | {"HOME": home}):
                context = ray.init(
                    address="local", runtime_env=for_workers, **{"include_dashboard": False} | init_arguments
                )
            yield context
        finally:
            ray.shutdown()
