"""Loading and launching machine code, through the CUDA driver."""

import ctypes
import functools
import hashlib
import sys
import threading
from array import array
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cuda.bindings import driver

from moefuse.codegen.assembler import CheckedCache
from moefuse.codegen.cuda.compiler import checked, compile_cuda, compiler_version
from moefuse.codegen.launch import CudaLaunch, Kernel, TensorMap
from moefuse.runtime.values import Frame, Values

REMEMBERED_MAPS = 4096


def cubin_of(kernel: Kernel, arch: int) -> bytes:
    """It is kept in Triton's cache, beside the source."""
    key = repr((kernel.source, arch, compiler_version()))
    cache, name = CheckedCache(hashlib.sha256(key.encode()).hexdigest()), f"{kernel.name}.cubin"
    if group := cache.get_group(name):
        return Path(group[name]).read_bytes()
    cubin = compile_cuda(kernel.source, kernel.file_name, arch).cubin
    cache.put(kernel.source, kernel.file_name, binary=False)
    cache.put_group(name, {name: cache.put(cubin, name)})
    return cubin


@functools.lru_cache(maxsize=REMEMBERED_MAPS)
def _encoded(description: TensorMap, address: int) -> Any:
    """A descriptor holds only an address and sizes, so it is right for whatever lies there."""
    shape, strides = description.shape, description.strides
    swizzle = f"{description.swizzle_bytes}B" if description.swizzle_bytes else "NONE"
    promotion = f"L2_{description.promotion_bytes}B"
    encoded = checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            len(shape),
            address + 2 * description.offset,
            [driver.cuuint64_t(size) for size in shape],
            [driver.cuuint64_t(2 * stride) for stride in strides],
            [driver.cuuint32_t(size) for size in description.box],
            [driver.cuuint32_t(1)] * len(shape),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            getattr(driver.CUtensorMapL2promotion, f"CU_TENSOR_MAP_L2_PROMOTION_{promotion}"),
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    # Drivers up to 13.1 may set a bit that is wrong below 128 KiB. Newer Tritons clear it too.
    last = sum((size - 1) * stride for size, stride in zip(shape, (1, *strides), strict=True))
    if 2 * last < 128 * 1024 and checked(driver.cuDriverGetVersion()) <= 13010:
        ctypes.c_uint64.from_address(encoded.getPtr() + 8).value &= ~(1 << 21)
    return encoded


@dataclass(frozen=True)
class CudaFunction:
    """A kernel for one GPU. It is loaded on first use, when that GPU must be current."""

    cubin: bytes
    name: str
    shared_bytes: int
    device_index: int
    prefers_shared: bool = False  # over L1

    @functools.cached_property
    def handle(self) -> Any:
        module = checked(driver.cuModuleLoadData(self.cubin))
        function = checked(driver.cuModuleGetFunction(module, self.name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(function, limit, self.shared_bytes))
        if self.prefers_shared:
            preference = driver.CUfunc_cache.CU_FUNC_CACHE_PREFER_SHARED
            checked(driver.cuFuncSetCacheConfig(function, preference))
        return function


@functools.cache
def _context(device_index: int) -> Any:
    checked(driver.cuInit(0))
    return checked(driver.cuDevicePrimaryCtxRetain(checked(driver.cuDeviceGet(device_index))))


def _config(shape: CudaLaunch) -> Any:
    attributes = []

    def attribute(name: str) -> Any:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attributes[-1].value

    if shape.dependent_launch:
        attribute("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    if shape.cooperative:
        attribute("COOPERATIVE").cooperative = 1
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = shape.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = shape.threads, 1, 1
    config.sharedMemBytes = shape.shared_bytes
    config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def _word(number: float) -> int:
    """A float is passed as fp32."""
    if isinstance(number, float):
        return int.from_bytes(array("f", [number]), sys.byteorder)
    return number % 2**64


class Launch(threading.local):
    """A kernel with its arguments laid out, so that a call only writes addresses over them.

    Each thread lays out its own. The kernel's GPU must be current.
    """

    def __init__(self, function: CudaFunction, shape: CudaLaunch, frame: Frame) -> None:
        # A thread has no context until it has made a call of the CUDA runtime.
        checked(driver.cuCtxSetCurrent(_context(function.device_index)))
        words = array("Q", [0] * len(shape.parameters))  # a narrower parameter is a word's low end
        first = words.buffer_info()[0]
        pointers = array("Q", range(first, first + words.itemsize * len(words), words.itemsize))
        places, maps = [], []
        for index, each in enumerate(shape.parameters):
            if isinstance(each, TensorMap):
                maps.append((index, each, *frame.locate(each.tensor)))
            elif isinstance(each, int):
                words[index] = _word(each)
            elif each == "tokens":
                words[index] = frame.tokens
            elif each in frame.numbers:
                words[index] = _word(frame.numbers[each])
            else:
                places.append((index, *frame.locate(each)))
        self.stream = 0
        self.arguments = (words, places, pointers, maps)
        self.call = (_config(shape), function.handle, pointers.buffer_info()[0], 0)

    def __call__(self, values: Values, stream: int) -> None:
        (words, places, pointers, maps), addresses, held = self.arguments, values.addresses, []
        for index, holder, offset in places:
            words[index] = addresses[holder] + offset
        for index, description, holder, offset in maps:
            held.append(encoded := _encoded(description, addresses[holder] + offset))
            pointers[index] = encoded.getPtr()
        if stream != self.stream:
            self.call[0].hStream, self.stream = driver.CUstream(stream), stream
        checked(driver.cuLaunchKernelEx(*self.call))
