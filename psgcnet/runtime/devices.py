"""Device selection through the CUDA driver, which needs no import of PyTorch."""

import ctypes
import re
import sys
from functools import cache
from typing import NamedTuple

from psgcnet.errors import DeviceError, ParameterError

_COMPUTE_CAPABILITY_MAJOR, _COMPUTE_CAPABILITY_MINOR = 75, 76  # values of CUdevice_attribute


class Gpu(NamedTuple):
    name: str
    compute_capability: int  # 75 for 7.5


@cache
def list_gpus() -> tuple[Gpu, ...]:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return ()
    count, handle, major, minor = (ctypes.c_int() for _ in range(4))
    name = ctypes.create_string_buffer(256)
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    gpus = []
    for index in range(count.value):
        driver.cuDeviceGet(ctypes.byref(handle), index)
        driver.cuDeviceGetName(name, len(name), handle)
        driver.cuDeviceGetAttribute(ctypes.byref(major), _COMPUTE_CAPABILITY_MAJOR, handle)
        driver.cuDeviceGetAttribute(ctypes.byref(minor), _COMPUTE_CAPABILITY_MINOR, handle)
        gpus.append(Gpu(name.value.decode(), 10 * major.value + minor.value))
    return tuple(gpus)


def choose_gpu_index(device: str) -> int | None:
    """Return the index of the GPU that `device` names, or None for the CPU."""
    match = re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device)
    if not match:
        raise ParameterError(f"unknown `device` {device!r}", "use auto, cpu, cuda or cuda:N")
    if device == "cpu" or (device == "auto" and not list_gpus()):
        return None
    index = int(match[1] or 0)
    if index >= len(list_gpus()):
        cause = f"there is no {device}: this machine has {len(list_gpus())} CUDA GPUs"
        raise DeviceError(cause, 'use `device="cpu"`')
    return index


def describe_device(gpu_index: int | None) -> str:
    return "cpu" if gpu_index is None else f"cuda:{gpu_index} ({list_gpus()[gpu_index].name})"
