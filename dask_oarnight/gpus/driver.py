"""Calls a GPU driver's own library, so that no framework is needed. It imports only the standard library.

As a program, it tries the first visible card of one vendor, and prints a ``Trial``. A driver that has been
initialised does not survive a fork, and a bad card can hang it, so nothing else may call ``try_card``.
"""

import ctypes
import json
import os
import sys
import uuid
from contextlib import suppress
from typing import NamedTuple

NVIDIA, AMD = "nvidia", "amd"

_HIP_NAMES = ["libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5"]
_TRIAL_BYTES = 2**22
_COMPUTE_MODE, _EXCLUSIVE_PROCESS = 20, 3
# The errors that every later call of the process returns too. HIP has some, by the same numbers.
_LASTING_ERRORS = {
    214: "an uncorrectable memory error",
    220: "an uncorrectable NVLink error",
    226: "a hardware error or an invalid access to another GPU",
    700: "an illegal memory access",
    702: "a kernel that timed out",
    710: "a device-side assertion",
    714: "a stack error",
    715: "an illegal instruction",
    716: "a misaligned address",
    717: "an invalid address space",
    718: "an invalid program counter",
    719: "a launch failure",
    721: "a leak of tensor memory",
    810: "a stop by the MPS server",
    911: "an error of an external device",
}


class Trial(NamedTuple):
    """What came of trying a card. ``problem`` is empty if it works."""

    problem: str = ""
    # False if the library is missing, which says nothing of the card.
    was_tried: bool = True
    uuid: str = ""
    # Whether only one process at a time may use it.
    is_exclusive: bool = False


class _DriverError(Exception):
    """A call returned an error."""


def _load(vendor: str, mode: int = ctypes.DEFAULT_MODE) -> ctypes.CDLL | None:
    rocm = os.path.join(os.environ.get("ROCM_PATH") or "/opt/rocm", "lib", _HIP_NAMES[0])
    for name in ["libcuda.so.1"] if vendor == NVIDIA else [*_HIP_NAMES, rocm]:
        with suppress(OSError):  # The next name may do.
            return ctypes.CDLL(name, mode)
    return None


def _call(library: ctypes.CDLL, function: str, *arguments: object) -> None:
    code = getattr(library, function)(*arguments)
    if code:
        raise _DriverError(f"{function.removesuffix('_v2')} failed with {_error_name(library, code)}")


def _error_name(library: ctypes.CDLL, code: int) -> str:
    name = ctypes.c_char_p()
    for function in ("cuGetErrorName", "hipDrvGetErrorName"):
        if hasattr(library, function):
            getattr(library, function)(code, ctypes.byref(name))
    return name.value.decode() if name.value else f"error {code}"


def try_card(vendor: str) -> Trial:
    library = _load(vendor)
    if library is None:
        return Trial(f"{'libcuda' if vendor == NVIDIA else 'libamdhip64'} cannot be loaded", was_tried=False)
    try:
        return _try_nvidia(library) if vendor == NVIDIA else _try_amd(library)
    except _DriverError as error:
        return Trial(str(error))
    except AttributeError as error:
        return Trial(f"the driver lacks a function: {error}", was_tried=False)


def _try_nvidia(library: ctypes.CDLL) -> Trial:
    device, context = ctypes.c_int(), ctypes.c_void_p()
    _call(library, "cuInit", 0)
    _call(library, "cuDeviceGet", ctypes.byref(device), 0)
    _call(library, "cuCtxCreate_v2", ctypes.byref(context), 0, device)
    _copy_there_and_back(library, "cuMemAlloc_v2", "cuMemcpyHtoD_v2", "cuMemcpyDtoH_v2")
    identity, mode = ctypes.create_string_buffer(16), ctypes.c_int()
    with suppress(AttributeError, _DriverError):  # The card works all the same.
        _call(library, "cuDeviceGetUuid", identity, device)
        _call(library, "cuDeviceGetAttribute", ctypes.byref(mode), _COMPUTE_MODE, device)
    name = f"GPU-{uuid.UUID(bytes=identity.raw)}" if any(identity.raw) else ""
    return Trial(uuid=name, is_exclusive=mode.value == _EXCLUSIVE_PROCESS)


def _try_amd(library: ctypes.CDLL) -> Trial:
    _call(library, "hipInit", 0)
    _call(library, "hipSetDevice", 0)
    _copy_there_and_back(library, "hipMalloc", "hipMemcpyHtoD", "hipMemcpyDtoH")
    return Trial()


def _copy_there_and_back(library: ctypes.CDLL, allocate: str, upload: str, download: str) -> None:
    address, size = ctypes.c_void_p(), ctypes.c_size_t(_TRIAL_BYTES)
    sent, received = os.urandom(_TRIAL_BYTES), ctypes.create_string_buffer(_TRIAL_BYTES)
    _call(library, allocate, ctypes.byref(address), size)
    _call(library, upload, address, sent, size)
    _call(library, download, received, address, size)
    if received.raw != sent:
        raise _DriverError("its memory gave back other bytes than it was given")


def lasting_error(vendor: str) -> str | None:
    """Wait for this process's kernels, and tell what has ruined its context, if anything has.

    For NVIDIA, it neither loads nor initialises the driver. Any call initialises AMD's, once it is loaded.
    """
    library = _load(vendor, os.RTLD_NOLOAD | os.RTLD_LAZY)
    if library is None:
        return None
    try:
        code = _wait_for_nvidia(library) if vendor == NVIDIA else library.hipDeviceSynchronize()
    except AttributeError:
        return None
    return _LASTING_ERRORS.get(code)


def _wait_for_nvidia(library: ctypes.CDLL) -> int:
    code = library.cuCtxSynchronize()
    if not code or code in _LASTING_ERRORS:
        return int(code)
    # This thread has no context. Others may have used the one that frameworks share.
    flags, is_active, context = ctypes.c_uint(), ctypes.c_int(), ctypes.c_void_p()
    code = library.cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(is_active))
    if code or not is_active.value:
        return int(code)
    code = library.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    if code:
        return int(code)
    code = library.cuCtxPushCurrent_v2(context)
    if not code:
        code = library.cuCtxSynchronize()
        library.cuCtxPopCurrent_v2(ctypes.byref(context))
    library.cuDevicePrimaryCtxRelease_v2(0)
    return int(code)


if __name__ == "__main__":
    # On a line of its own, whatever the driver has printed.
    print(f"\n{json.dumps(try_card(sys.argv[1]))}")
