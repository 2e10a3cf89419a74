"""Every use of Ray's private names, and of those that it may change in any release."""

import contextlib
import os
from typing import Any, NamedTuple

from lockstep.patches import patched


class RunStorage(NamedTuple):
    # A pyarrow file system, and the run's folder in it.
    filesystem: Any
    path: str
    # The same across worker restarts, and new for each `fit`.
    run_id: str
    # Whether Ray removes old checkpoints.
    prunes: bool


def run_storage() -> RunStorage | None:
    """None outside a Ray Train worker."""
    from ray.train.v2._internal.execution.context import get_train_context

    try:
        context = get_train_context()
    except RuntimeError:
        return None
    storage = context.storage_context
    run = context.train_run_context
    prunes = run.run_config.checkpoint_config.num_to_keep is not None
    return RunStorage(storage.storage_filesystem, storage.experiment_fs_path, run.run_id, prunes)


def token_variables() -> dict[str, str]:
    """Make Ray's authentication token as `ray.init` would, and point services with another home to it."""
    from ray._private.authentication import authentication_token_setup as tokens

    tokens.ensure_token_if_auth_enabled()
    path = tokens._get_default_token_path()
    is_given = os.environ.keys() & {"RAY_AUTH_TOKEN", "RAY_AUTH_TOKEN_PATH"}
    return {} if is_given or not path.exists() else {"RAY_AUTH_TOKEN_PATH": str(path)}


def node_on_loopback() -> contextlib.AbstractContextManager[None]:
    """Ray reads its switch for this from the environment on import, which may be long past."""
    from ray._private import ray_constants

    return patched(ray_constants, "ENABLE_RAY_CLUSTER", False)
