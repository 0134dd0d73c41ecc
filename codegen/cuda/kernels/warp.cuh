// Small helpers for warps and for the cache.
#pragma once

#include "basics.cuh"

// The shuffle tells the compiler that all lanes agree, so what follows from it takes no registers.
__device__ inline int own_warp() { return __shfl_sync(WHOLE_WARP, threadIdx.x / 32, 0); }

// Start to bring the data into L2. Unlike a load, this is safe while it is being written.
__device__ inline void prefetch_line(const void* data) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(data));
}
