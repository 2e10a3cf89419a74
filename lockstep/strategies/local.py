"""One process, plain PyTorch."""

import torch.distributed as dist

from lockstep.config import detect_launcher
from lockstep.errors import ConfigError
from lockstep.ranks.communicator import Communicator, LocalCommunicator
from lockstep.ranks.devices import choose_device
from lockstep.strategies.base import DistributedStrategy


class LocalStrategy(DistributedStrategy):
    """The same interface in one process, with no process group. It takes the arguments of `DistributedStrategy`.

    Not collective.

    Raises:
        ConfigError: A launcher started several ranks, or an option asks for another backend.

    Examples:
        >>> with LocalStrategy(device="cpu") as strategy:
        ...     strategy.rank(), strategy.size()
        (0, 1)
    """

    def connect(self) -> Communicator:
        """Not collective. It raises `ConfigError` where a launcher started several ranks."""
        size = (
            dist.get_world_size() if dist.is_available() and dist.is_initialized() else detect_launcher().size
        )
        if size > 1:
            raise ConfigError(
                f"The strategy 'local' is one process, but this is one of {size} ranks, which would each train "
                "alone. Use 'ddp', 'fsdp' or a ZeRO stage, or start a single process."
            )
        return LocalCommunicator(choose_device(self.config.device, local_rank=0))
