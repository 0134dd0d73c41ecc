// A barrier for all the blocks of a cooperative launch.
#pragma once

#include "basics.cuh"

// The driver keeps a counter for such launches, so no kernel has to zero one. This finds it where
// `cooperative_groups::grid_group` does, and keeps its convention: the arrivals at one barrier add
// up to the top bit. That library's header needs others, which torch does not install.
__device__ inline uint32* grid_counter() {
    uint32 high, low;
    asm("mov.u32 %0, %%envreg1; mov.u32 %1, %%envreg2;" : "=r"(high), "=r"(low));
    return reinterpret_cast<uint32*>(uint64(high) << 32 | low) + 1;
}

// After `wait`, a block sees what every block wrote before its `arrive`. The two must alternate.
class GridBarrier {
    static constexpr uint32 PHASE = 1u << 31;
    uint32 before;  // its top bit is the counter's until all blocks have arrived

public:
    // An earlier kernel on the stream may use the same counter, so it must have finished.
    __device__ GridBarrier() {
        if (threadIdx.x == 0)
            asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];"
                         : "=r"(before)
                         : "l"(grid_counter())
                         : "memory");
    }

    __device__ void arrive() const {
        const uint32 share = blockIdx.x ? 1 : PHASE - (gridDim.x - 1);
        __syncthreads();
        if (threadIdx.x == 0)
            asm volatile("red.add.release.gpu.global.u32 [%0], %1;" ::"l"(grid_counter()),
                         "r"(share)
                         : "memory");
    }

    __device__ void wait() {
        if (threadIdx.x == 0) {
            uint32 now;
            do {
                asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                             : "=r"(now)
                             : "l"(grid_counter())
                             : "memory");
            } while (!((now ^ before) & PHASE));
            before = now;
        }
        __syncthreads();
    }
};
