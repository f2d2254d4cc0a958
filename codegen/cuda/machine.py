"""The GPUs that a module is built for, and those that this machine has."""

from __future__ import annotations

import ctypes
import re
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from tcc.codegen.instructions import MMAS
from tcc.relay_ir.dtypes import DType
from tcc.relay_ir.errors import TccError

WARP = 32
SHARED_BYTES = 48 << 10
"""What a block may use on every GPU without asking for more."""
DEFAULT_CAPABILITIES = (80, 90)

_OLDEST = 70
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


@dataclass(frozen=True)
class Gpu:
    capabilities: tuple[int, ...]
    """In rising order, with 8.6 as 86. The last is also kept as PTX, which newer GPUs compile when they load it."""

    @property
    def name(self) -> str:
        return ",".join(f"sm_{capability}" for capability in self.capabilities)

    def multiplies(self, dtype: DType) -> bool:
        """Whether all have tensor cores for operands of this type."""
        return dtype in MMAS and MMAS[dtype].needs <= {f"sm_{n}" for n in range(_OLDEST, self.capabilities[0] + 1)}


class Device(NamedTuple):
    name: str
    capability: int


def find_gpu(arch: str | None = None) -> Gpu:
    """Those that `arch` lists, as in "sm_80,sm_90"; else this machine's; else the default."""
    if arch is None:
        capabilities = {device.capability for device in devices()} or set(DEFAULT_CAPABILITIES)
    elif isinstance(arch, str) and re.fullmatch(r"sm_\d{2,3}([, ]+sm_\d{2,3})*", arch):
        capabilities = set(map(int, re.findall(r"\d+", arch)))
    else:
        raise TccError(f"arch is {arch!r}.\nName one or more GPU architectures, as in 'sm_86' or 'sm_80,sm_90'.")
    if min(capabilities) < _OLDEST:
        raise TccError(
            f"a GPU of architecture sm_{min(capabilities)} is too old: tcc needs sm_{_OLDEST} or later.\n"
            "Name a newer one with --arch, or compile for the target 'c'."
        )
    return Gpu(tuple(sorted(capabilities)))


@cache
def devices() -> tuple[Device, ...]:
    """What the driver reports. There are none if there is no driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return ()
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    return tuple(filter(None, (_describe(driver, ordinal) for ordinal in range(count.value))))


def _describe(driver: ctypes.CDLL, ordinal: int) -> Device | None:
    device, major, minor, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
    failed = (
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        or driver.cuDeviceGetName(name, len(name), device)
        or driver.cuDeviceGetAttribute(ctypes.byref(major), _MAJOR, device)
        or driver.cuDeviceGetAttribute(ctypes.byref(minor), _MINOR, device)
    )
    return None if failed else Device(name.value.decode(errors="replace"), 10 * major.value + minor.value)
