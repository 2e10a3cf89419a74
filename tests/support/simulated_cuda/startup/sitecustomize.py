"""Python imports this at start-up, so that scripts and the ranks that they spawn need no change."""

import os

from tests.support import simulated_cuda

simulated_cuda.install(int(os.environ[simulated_cuda.DEVICES_VARIABLE]))
