"""What the launcher that started this process says about its place in the job."""

import dataclasses
import os


@dataclasses.dataclass(frozen=True, kw_only=True)
class Launcher:
    name: str = "python"
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    # False where the launcher gave no local rank and size, and the two above assume one machine.
    knows_local_place: bool = True
    address: str | None = None
    port: int | None = None


def detect_launcher() -> Launcher:
    env = os.environ
    if "WORLD_SIZE" not in env:
        return Launcher()
    return Launcher(
        name="torchrun",
        rank=int(env["RANK"]),
        size=int(env["WORLD_SIZE"]),
        local_rank=int(env.get("LOCAL_RANK", env["RANK"])),
        local_size=int(env.get("LOCAL_WORLD_SIZE", env["WORLD_SIZE"])),
        knows_local_place="LOCAL_WORLD_SIZE" in env,
        address=env.get("MASTER_ADDR"),
        port=int(env["MASTER_PORT"]) if "MASTER_PORT" in env else None,
    )
