"""Options, and the readers of the files and launchers that set them. Nothing here imports torch."""

from lockstep.config.launcher import Launcher, detect_launcher
from lockstep.config.load import load_config
from lockstep.config.settings import ComponentConfig, DeepSpeedSettings, FsdpSettings, LossScaling
from lockstep.config.strategy_config import StrategyConfig

__all__ = [
    "ComponentConfig",
    "DeepSpeedSettings",
    "FsdpSettings",
    "Launcher",
    "LossScaling",
    "StrategyConfig",
    "detect_launcher",
    "load_config",
]
