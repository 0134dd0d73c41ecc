"""Generated CUDA C++ to something that launches, through the CUDA driver."""

import functools
import hashlib
from array import array
from pathlib import Path
from typing import Any

from cuda.bindings import driver

from moefuse.codegen.assembler import CheckedCache
from moefuse.codegen.cuda.compiler import checked, compile_cuda, compiler_version
from moefuse.codegen.launch import Kernel, TensorMap
from moefuse.ir.sizes import as_function

REMEMBERED_LAUNCHES = 4096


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


@functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)
def _encoded(description: TensorMap, address: int) -> Any:
    """A descriptor holds only an address and sizes, so it is right for whatever lies there."""
    rank = len(description.shape)
    return checked(
        driver.cuTensorMapEncodeTiled(
            driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
            rank,
            address + 2 * description.offset,
            [driver.cuuint64_t(size) for size in description.shape],
            [driver.cuuint64_t(2 * stride) for stride in description.strides],
            [driver.cuuint32_t(size) for size in description.box],
            [driver.cuuint32_t(1)] * rank,
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )


class CudaFunction:
    """A kernel on one GPU."""

    def __init__(self, kernel: Kernel, arch: int, device_index: int) -> None:
        assert kernel.cuda
        self.shape, self.blocks = kernel.cuda, as_function(kernel.cuda.blocks)
        checked(driver.cuInit(0))
        device = checked(driver.cuDeviceGet(device_index))
        self.context = checked(driver.cuDevicePrimaryCtxRetain(device))
        self._make_current()
        module = checked(driver.cuModuleLoadData(cubin_of(kernel, arch)))
        self.function = checked(driver.cuModuleGetFunction(module, kernel.name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self.function, limit, self.shape.shared_bytes))
        self._config = functools.lru_cache(maxsize=REMEMBERED_LAUNCHES)(self._make_config)

    def _make_current(self) -> None:
        """A thread has no context until it has made a call of the CUDA runtime."""
        checked(driver.cuCtxSetCurrent(self.context))

    def _make_config(self, tokens: int, stream: int) -> Any:
        shape, attributes = self.shape, []

        def attribute(name: str) -> Any:
            attributes.append(driver.CUlaunchAttribute())
            attributes[-1].id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
            return attributes[-1].value

        if shape.dependent_launch:
            attribute(
                "PROGRAMMATIC_STREAM_SERIALIZATION"
            ).programmaticStreamSerializationAllowed = 1
        if shape.cooperative:
            attribute("COOPERATIVE").cooperative = 1
        if shape.cluster > 1:
            cluster = attribute("CLUSTER_DIMENSION").clusterDim
            cluster.x, cluster.y, cluster.z = shape.cluster, 1, 1
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = self.blocks(tokens), 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = shape.threads, 1, 1
        config.sharedMemBytes, config.hStream = shape.shared_bytes, driver.CUstream(stream)
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config

    def __call__(self, values: dict[str, int], stream: int) -> None:
        """`values` holds "tokens" and each tensor's address. The kernel's GPU must be current."""
        parameters = self.shape.parameters
        words = array("Q", [values[each] if type(each) is str else 0 for each in parameters])
        maps = {
            index: _encoded(each, values[each.tensor])
            for index, each in enumerate(parameters)
            if isinstance(each, TensorMap)
        }
        first = words.buffer_info()[0]
        pointers = array("Q", range(first, first + 8 * len(words), 8))
        for index, encoded in maps.items():
            pointers[index] = encoded.getPtr()
        self._make_current()
        config = self._config(values["tokens"], stream)
        checked(driver.cuLaunchKernelEx(config, self.function, pointers.buffer_info()[0], 0))
