// Sums over a warp and over a block, and the cluster that shares a job.
#pragma once

#include "basics.cuh"
#include "cluster.cuh"
#include "warp.cuh"

// Each warp repeats the work that steers a search, so more would be slower.
constexpr int THREADS = 512, WARPS = THREADS / 32;

__device__ inline int own_lane() { return threadIdx.x % 32; }

// Over each run of LANES lanes. Every lane gets the result.
template <int LANES = 32, class Number, class Combine>
__device__ inline Number reduce_lanes(Number value, Combine combine) {
    for (int apart = LANES / 2; apart; apart /= 2)
        value = combine(value, __shfl_xor_sync(WHOLE_WARP, value, apart));
    return value;
}

template <int LANES = 32, class Number> __device__ inline Number sum_lanes(Number value) {
    return reduce_lanes<LANES>(value, [](Number a, Number b) { return a + b; });
}

__device__ inline uint32 running_sum(uint32 value) {
    for (int apart = 1; apart < 32; apart *= 2) {
        uint32 earlier = __shfl_up_sync(WHOLE_WARP, value, apart);
        if (own_lane() >= apart) value += earlier;
    }
    return value;
}

// `by_warp` stays in use until the block's next barrier.
template <class Combine>
__device__ inline float reduce_block(float value, float* by_warp, Combine combine) {
    value = reduce_lanes(value, combine);
    if (own_lane() == 0) by_warp[threadIdx.x / 32] = value;
    __syncthreads();
    return reduce_lanes<WARPS>(by_warp[own_lane() % WARPS], combine);
}

__device__ inline float sum_block(float value, float* by_warp) {
    return reduce_block(value, by_warp, [](float a, float b) { return a + b; });
}

// A block by itself, or with the others of its cluster.
template <int BLOCKS> struct Team {
    bool together;

    __device__ int size() const { return BLOCKS > 1 && together ? BLOCKS : 1; }

    __device__ void meet() const {
        if (size() > 1) meet_cluster();
        else __syncthreads();
    }

    template <class Shared> __device__ Shared* of_member(Shared* own, int member) const {
        return size() > 1 ? in_block(own, member) : own;
    }
};
