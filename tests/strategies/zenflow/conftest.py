import functools

import pytest
import torch


@pytest.fixture(scope="package", autouse=True)
def _kernel_before_forking():
    """Each of DeepSpeed's CPU optimizers asks for the processor's name, which takes a second."""
    import cpuinfo

    from lockstep.internals.deepspeed import load
    from lockstep.internals.deepspeed_adam import load_kernel

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpuinfo, "get_cpu_info", functools.cache(cpuinfo.get_cpu_info))
        cpuinfo.get_cpu_info()
        load(torch.device("cpu"))
        load_kernel()
        yield
