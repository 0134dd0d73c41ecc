// Small helpers for warps and for the cache.
#pragma once

#include "basics.cuh"

// Tells the compiler that all lanes agree, so what follows from the value takes no registers and
// branches on it need no care for divergence.
__device__ inline int uniform(int value) { return __shfl_sync(WHOLE_WARP, value, 0); }

__device__ inline int own_warp() { return uniform(threadIdx.x / 32); }

// Start to bring the data into L2. Unlike a load, this is safe while it is being written.
__device__ inline void prefetch_line(const void* data) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(data));
}
