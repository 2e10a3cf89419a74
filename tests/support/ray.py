"""A real Ray on this machine only, with its driver in a process of its own.

    outcome = on_driver(scenario, argument)

Later tests fork ranks, which a process that has been a Ray driver can't safely do.
"""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import cloudpickle

from tests.support import ROOT

SETTINGS = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(ROOT),
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.3",
    # Ray first tries the old size again after losing a node, and retries once this has passed.
    "RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "20",
    # For a loaded machine.
    "RAY_raylet_start_wait_time_s": "300",
    "RAY_worker_register_timeout_seconds": "600",
    "RAY_memory_monitor_refresh_ms": "0",
    "RAY_worker_niceness": "0",
    # Each of these starts processes that no test needs, and that take seconds to import.
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}
STORE_BYTES = 200 * 2**20
DRIVER = """
import sys, pathlib, cloudpickle
mailbox = pathlib.Path(sys.argv[1])
function, args = cloudpickle.loads(mailbox.read_bytes())
mailbox.write_bytes(cloudpickle.dumps(function(*args)))
"""


@contextlib.contextmanager
def private_environment():
    """Variables under which Ray asks no metadata address and keeps its files in a scratch folder."""
    # Short, since Ray's sockets lie beneath it.
    with tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
        own = {"HOME": home, "RAY_TMPDIR": home, "XDG_CACHE_HOME": cache}
        yield {k: v for k, v in os.environ.items() if k != "RAY_ADDRESS"} | SETTINGS | own


def run_python(*arguments, cwd=None):
    """Python's output. Whatever it started ends with it."""
    with private_environment() as environment, tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=environment,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        try:
            process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            log.seek(0)
            print(output := log.read())
    assert process.returncode == 0, output[-4000:]
    return output


def on_driver(function, *args, cwd=None):
    """`function(*args)` in a new process, in which it may start Ray."""
    with tempfile.TemporaryDirectory() as folder:
        mailbox = Path(folder, "mailbox")
        mailbox.write_bytes(cloudpickle.dumps((function, args)))
        run_python("-c", DRIVER, mailbox, cwd=cwd)
        return cloudpickle.loads(mailbox.read_bytes())


def one_node(cpus=4):
    from lockstep.integrations.ray import local_cluster

    return local_cluster(num_cpus=cpus, object_store_memory=STORE_BYTES)


@contextlib.contextmanager
def raylets(*cpus):
    """A node for each count of logical CPUs. Yields the cluster and the nodes, head first."""
    import ray
    from ray.cluster_utils import Cluster

    assert Path("~/ray_bootstrap_config.yaml").expanduser().exists(), "Call this through on_driver."
    cluster = Cluster()
    try:
        settings = {"object_store_memory": STORE_BYTES, "include_dashboard": False}
        # All are on 127.0.0.1, since a raylet with another address listens on the network.
        nodes = [cluster.add_node(num_cpus=count, wait=False, **settings) for count in cpus]
        cluster.wait_for_nodes(timeout=300)
        yield cluster, nodes
    finally:
        ray.shutdown()
        cluster.shutdown()
