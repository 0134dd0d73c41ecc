// A counting sort of the slots by expert, and the jobs of both grouped GEMMs.
//
// Atomics decide the order within an expert. No result depends on it: a row of a product is the
// same wherever it lies in its tile.
#pragma once

#include "jobs.cuh"

template <class S> struct SlotSort {
    const typename S::Id* ids;
    int slots;
    int* counts;  // [blocks, experts], if a launch of `count` goes ahead

    // Block b places the slots from first_slot(b) up to the next block's.
    __device__ int first_slot(int block) const {
        return min(block * ceil_div(slots, gridDim.x), slots);
    }

    // Call visit(slot, expert) for these slots. One that is dropped has a negative expert.
    template <class Visit> __device__ void each_slot(int first, int end, Visit visit) const {
        constexpr int IN_FLIGHT = 4;
        for (int slot = first + threadIdx.x; slot < end; slot += IN_FLIGHT * S::THREADS) {
            int64 loaded[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i)
                loaded[i] = slot + i * S::THREADS < end ? ids[slot + i * S::THREADS] : 0;
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i)
                if (slot + i * S::THREADS < end)
                    visit(slot + i * S::THREADS, S::expert_of(loaded[i]));
        }
    }

    // The GEMM after this starts at once, and so may read nothing ahead of its own wait.
    static __device__ void begin(int* counters, int count) {
        start_next_kernel();
        for (int each = threadIdx.x; each < count; each += S::THREADS) counters[each] = 0;
        __syncthreads();
        await_earlier_kernel();
    }

    __device__ void count() const {
        extern __shared__ int counters[];
        begin(counters, S::EXPERTS);
        each_slot(first_slot(blockIdx.x), first_slot(blockIdx.x + 1), [&](int, int expert) {
            if (expert >= 0) atomicAdd(counters + expert, 1);
        });
        __syncthreads();
        for (int expert = threadIdx.x; expert < S::EXPERTS; expert += S::THREADS)
            counts[blockIdx.x * S::EXPERTS + expert] = counters[expert];
    }

    // Each expert's slots in the blocks before this one, and in the rest.
    __device__ void tally(int* earlier, int* later) const {
        if constexpr (S::PRECOUNTED) {
            constexpr int READERS = ceil_div(S::THREADS, S::EXPERTS);
            for (int task = threadIdx.x; task < READERS * S::EXPERTS; task += S::THREADS) {
                int before = 0, all = 0;
#pragma unroll 8
                for (int block = task / S::EXPERTS; block < gridDim.x; block += READERS) {
                    const int count = counts[block * S::EXPERTS + task % S::EXPERTS];
                    before += block < blockIdx.x ? count : 0, all += count;
                }
                atomicAdd(earlier + task % S::EXPERTS, before);
                atomicAdd(later + task % S::EXPERTS, all - before);
            }
        } else {
            each_slot(0, slots, [&, own = first_slot(blockIdx.x)](int slot, int expert) {
                if (expert >= 0) atomicAdd((slot < own ? earlier : later) + expert, 1);
            });
        }
    }

    // starts[e] = the sum of size(e') over e' < e, by one warp. Gives the sum over all.
    template <class Size> static __device__ int scan(int* starts, Size size) {
        constexpr int EACH = ceil_div(S::EXPERTS, 32);
        const int lane = threadIdx.x % 32, first = lane * EACH, end = min(first + EACH, S::EXPERTS);
        int own = 0;
        for (int expert = first; expert < end; ++expert) own += size(expert);
        int through = own;
        for (int distance = 1; distance < 32; distance *= 2) {
            const int before = __shfl_up_sync(WHOLE_WARP, through, distance);
            if (lane >= distance) through += before;
        }
        for (int expert = first, start = through - own; expert < end; start += size(expert++))
            starts[expert] = start;
        return __shfl_sync(WHOLE_WARP, through, 31);
    }

    // order[row] = slot, and places[slot] = row, or -1 for a dropped slot.
    __device__ void sort(int* order, int* places, int* up_jobs, int* down_jobs) const {
        extern __shared__ int counters[];
        int *earlier = counters, *rows = earlier + S::EXPERTS;
        int *first_row = rows + S::EXPERTS, *first_tile = first_row + S::EXPERTS;  // of each GEMM
        const auto table = [&](int gemm) -> JobTable& {
            return *reinterpret_cast<JobTable*>(gemm ? down_jobs : up_jobs);
        };
        const auto tiles = [&](int gemm, int expert) {
            return gemm ? ceil_div(rows[expert], S::DOWN_ROWS) : ceil_div(rows[expert], S::UP_ROWS);
        };

        begin(counters, 2 * S::EXPERTS);
        tally(earlier, rows);
        __syncthreads();
        for (int expert = threadIdx.x; expert < S::EXPERTS; expert += S::THREADS)
            rows[expert] += earlier[expert];
        __syncthreads();
        if (const int warp = threadIdx.x / 32; warp < 2) {
            const auto size = [&](int expert) { return tiles(warp, expert); };
            const int total = scan(first_tile + warp * S::EXPERTS, size);
            if (threadIdx.x % 32 == 0 && blockIdx.x == 0) table(warp) = {total, 0};
        } else if (warp == 2) {
            scan(first_row, [&](int expert) { return rows[expert]; });
        }
        __syncthreads();

        for (int task = threadIdx.x; task < 2 * S::EXPERTS; task += S::THREADS) {
            const int expert = task % S::EXPERTS, gemm = task / S::EXPERTS;
            for (int index = blockIdx.x; index < tiles(gemm, expert); index += gridDim.x)
                table(gemm).entry(first_tile[task] + index) =
                    {expert, first_row[expert], rows[expert], index};
        }
        each_slot(first_slot(blockIdx.x), first_slot(blockIdx.x + 1), [&](int slot, int expert) {
            const int row = expert < 0 ? -1 : first_row[expert] + atomicAdd(earlier + expert, 1);
            places[slot] = row;
            if (row >= 0) order[row] = slot;
        });
    }
};
