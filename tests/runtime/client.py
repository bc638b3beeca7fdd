"""Evaluates each input line with the driver at hand, and prints the result."""

import ctypes
import os  # noqa: F401
import sys
from ctypes import byref, c_size_t, c_void_p

cuda = ctypes.CDLL("libcuda.so.1")
MIB = 1 << 20


def get(function, *arguments):
    """The function's one output, or its error as a negative number."""
    value = c_size_t()
    status = function(byref(value), *map(c_size_t, arguments))
    return -status or value.value


def call(function, *arguments):
    return function(*map(c_size_t, arguments))


def by_address(name, version):
    """As the CUDA runtime finds functions: through the cuGetProcAddress that cuGetProcAddress gives."""

    def look_up(through, name, version):
        address = c_void_p()
        through(name.encode(), byref(address), version, c_size_t(0), None)
        return cuda._FuncPtr(address.value)

    return look_up(look_up(cuda.cuGetProcAddress_v2, "cuGetProcAddress", 12000), name, version)


def memory():
    free, total = c_size_t(), c_size_t()
    cuda.cuMemGetInfo_v2(byref(free), byref(total))
    return free.value // MIB, total.value // MIB


def nvml_memory(device=1):
    """Total, free and used by the first version of the call, then total, reserved, free and used."""
    nvml, first, second = ctypes.CDLL("libnvidia-ml.so.1"), (c_size_t * 3)(), (c_size_t * 5)()
    nvml.nvmlDeviceGetMemoryInfo(c_size_t(device), first)
    nvml.nvmlDeviceGetMemoryInfo_v2(c_size_t(device), second)
    return [value // MIB for value in (*first, *second[1:])]


def pool(location_type, default=False):
    properties = (ctypes.c_int * 8)(1, 0, location_type)
    if default:
        return get(cuda.cuMemGetDefaultMemPool, ctypes.addressof(properties) + 8, 1)
    return get(cuda.cuMemPoolCreate, ctypes.addressof(properties))


def create(size):
    on_device = (ctypes.c_int * 8)(1, 0, 1)
    return get(cuda.cuMemCreate, size, ctypes.addressof(on_device), 0)


def groups_seen():
    resource = (ctypes.c_uint * 36)()
    cuda.cuDeviceGetDevResource(0, resource, 1)
    return resource[24]


def clusters_that_fit(kernel, size):
    """The fake driver's functions are their own names."""
    name, attribute = ctypes.create_string_buffer(kernel.encode()), (ctypes.c_uint * 18)(4, 0, size, 1, 1)
    config = (c_size_t * 7)(0, 0, 0, 0, 0, ctypes.addressof(attribute), 1)
    return get(cuda.cuOccupancyMaxActiveClusters, ctypes.addressof(name), ctypes.addressof(config))


def fake(name):
    """One of the fake driver's variables."""
    return c_size_t.in_dll(cuda, f"fake_{name}")


def launch(stream=0):
    """On how many SMs it ran."""
    assert call(cuda.cuLaunchKernel, 0, 0, 0, 0, 0, 0, 0, 0, stream, 0, 0) == 0
    return fake("ran_on").value


def capture(stream):
    graph = c_size_t()
    call(cuda.cuStreamBeginCapture_v2, stream, 0)
    launch(stream)
    call(cuda.cuStreamEndCapture, stream, ctypes.addressof(graph))
    made = get(cuda.cuGraphInstantiateWithFlags, graph.value, 0)
    call(cuda.cuGraphDestroy, graph.value)
    return made


def replay(graph, stream=0):
    assert call(cuda.cuGraphLaunch, graph, stream) == 0
    return fake("ran_on").value


for line in sys.stdin:
    print(">", repr(eval(line)), flush=True)
