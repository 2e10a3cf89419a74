"""What `torch.cuda` needs in Python, which the CPU-only build lacks."""

import functools
import time
from types import SimpleNamespace

import torch

# What each device reports. Nothing enforces it.
MEMORY = 16 * 2**30


class Stream(torch.Stream):
    def __new__(cls, device=None, priority=0, **identity):
        if identity:
            return super().__new__(cls, **identity)
        index = torch.cuda._get_device_index(device, optional=True)
        return super().__new__(cls, torch.device("cuda", index), priority=priority)

    @property
    def cuda_stream(self):
        return self.stream_id

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        event.wait(self)


class Event(torch.Event):
    def __new__(cls, enable_timing=False, blocking=False, interprocess=False, external=False):
        return super().__new__(cls, "cuda", enable_timing=enable_timing)

    def record(self, stream=None):
        """The simulated device has done all its work by now."""
        self.time = time.perf_counter()
        super().record(stream)

    def elapsed_time(self, end_event):
        return 1000 * (end_event.time - self.time)


def _nothing(*args, **kwargs):
    pass


def _exchange_device(index):
    if index < 0:
        return -1
    previous = torch._C._accelerator_getDeviceIndex()
    torch._C._accelerator_setDeviceIndex(index)
    return previous


def _current_stream(index):
    stream = torch._C._accelerator_getStream(index)
    return stream.stream_id, stream.device_index, stream.device_type


def _properties(index):
    return SimpleNamespace(
        name="Simulated GPU",
        major=8,
        minor=0,
        total_memory=MEMORY,
        multi_processor_count=1,
        uuid=index,
        memory_clock_rate=10**6,
        memory_bus_width=4096,
    )


def install_bindings(devices):
    """What torch.cuda expects of a CUDA build, mostly by way of the generic accelerator bindings."""
    native = torch._C
    cuda_type = native._autograd.DeviceType.CUDA.value
    bindings = {
        "init": _nothing,
        "getDeviceCount": lambda: devices,
        "getDevice": native._accelerator_getDeviceIndex,
        "setDevice": native._accelerator_setDeviceIndex,
        "getArchFlags": _nothing,
        "getCurrentStream": _current_stream,
        "getCurrentRawStream": lambda index: _current_stream(index)[0],
        "getDefaultStream": lambda index: (0, index, cuda_type),
        "setStream": lambda **identity: native._accelerator_setStream(torch.Stream(**identity)),
        "synchronize": lambda: native._accelerator_synchronizeDevice(torch.cuda.current_device()),
        "emptyCache": _nothing,
        "memoryStats": native._accelerator_getDeviceStats,
        "resetPeakMemoryStats": native._accelerator_resetPeakStats,
        "resetAccumulatedMemoryStats": native._accelerator_resetAccumulatedStats,
    }
    for name, binding in bindings.items():
        setattr(native, f"_cuda_{name}", binding)
    native._has_cuda = True

    cuda = torch.cuda
    cuda.Stream = cuda.streams.Stream = Stream
    cuda.Event = cuda.streams.Event = Event
    # Dynamo needs them to be two functions.
    cuda._exchange_device, cuda._maybe_exchange_device = (
        _exchange_device,
        lambda index: _exchange_device(index),
    )
    cuda._get_device_properties = _properties
    cuda._device_count_nvml = lambda: devices
    cuda.default_generators = tuple(map(torch.ops.simulated_cuda.default_generator, range(devices)))
    cuda.graphs._cuda_isCurrentStreamCapturing = lambda: False
    cuda._cudart = SimpleNamespace(
        cudaMemGetInfo=lambda index: (MEMORY - cuda.memory_allocated(index), MEMORY),
        cudaHostRegister=lambda address, size, flags: torch.ops.simulated_cuda.host_register(address, size),
        cudaHostUnregister=torch.ops.simulated_cuda.host_unregister,
        cudaError=SimpleNamespace(success=0),
    )
    cuda.nvtx._nvtx = SimpleNamespace(rangePushA=_nothing, rangePop=_nothing, markA=_nothing)
    # Inductor would write Triton kernels. Dynamo and AOTAutograd run as on a GPU.
    torch.compile = functools.partial(torch.compile, backend="aot_eager")
    # Only CUDA's kernel takes integers, with which transformers counts each expert's tokens.
    histc = torch.histc
    torch.histc = lambda values, *args, **kwargs: histc(values.double(), *args, **kwargs).to(values.dtype)


def install_storages():
    """The CPU-only build refuses to create or resize a CUDA storage by itself."""
    create, resize = torch.UntypedStorage.__new__, torch.UntypedStorage.resize_

    def create_anywhere(cls, *args, **options):
        device = options.get("device")
        if device is None or torch.device(device).type != "cuda":
            return create(cls, *args, **options)
        content = args[0] if args else 0
        make = torch.empty if isinstance(content, int) else torch.tensor
        return make(content, dtype=torch.uint8, device=device).untyped_storage()

    def resize_anywhere(storage, size):
        if storage.device.type != "cuda":
            return resize(storage, size)
        torch.ops.simulated_cuda.resize_storage(storage, size)
        return storage

    torch.UntypedStorage.__new__ = create_anywhere
    torch.UntypedStorage.resize_ = resize_anywhere
