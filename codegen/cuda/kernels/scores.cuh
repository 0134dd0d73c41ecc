// A router's operators on whole rows. `ir/router.py` defines each of them.
//
// A warp holds a row in its registers: number `i` is in part `i / 32` of lane `i % 32`. Spare
// places hold anything, so reductions mask them. Every lane holds the number of a row of one.
#pragma once

#include "warp.cuh"

constexpr int MOST_ROWS = 8;  // only this many of a block's first warps hold rows

template <int WIDTH> struct Row {
    static constexpr int PARTS = (WIDTH + 31) / 32;
    float parts[PARTS];

    static __device__ int position(int part) {
        return WIDTH == 1 ? 0 : part * 32 + threadIdx.x % 32;
    }

    __device__ float operator[](int part) const { return parts[WIDTH == 1 ? 0 : part]; }

    template <class OfPart> static __device__ Row of(OfPart number) {
        Row row;
#pragma unroll
        for (int part = 0; part < PARTS; ++part) row.parts[part] = number(part);
        return row;
    }

    // All lanes call this together, each for a position of its own.
    __device__ float at(int wanted) const {
        float found = parts[0];
#pragma unroll
        for (int part = 0; part < PARTS && WIDTH > 1; ++part) {
            const float number = __shfl_sync(WHOLE_WARP, parts[part], wanted % 32);
            found = wanted / 32 == part ? number : found;
        }
        return found;
    }

    // `wanted` and `number` are the same in every lane.
    __device__ void set(int wanted, float number) {
#pragma unroll
        for (int part = 0; part < PARTS; ++part)
            parts[part] = position(part) == wanted ? number : parts[part];
    }

    // Calls `visit(part, inside)` for the parts that hold some of a segment.
    template <int LENGTH, class Visit> static __device__ void each_part(int segment, Visit visit) {
        const int start = segment * LENGTH;
#pragma unroll
        for (int part = start / 32; part <= (start + LENGTH - 1) / 32; ++part)
            visit(part, start <= position(part) && position(part) < start + LENGTH);
    }
};

template <class Number, int WIDTH, class Visit>
__device__ inline void each_number(const Row<WIDTH>& row, Visit visit) {
#pragma unroll
    for (int part = 0; part < row.PARTS; ++part)
        if (const int position = part * 32 + threadIdx.x % 32; position < WIDTH)
            visit(position, narrow<Number>(row[part]));
}

template <int WIDTH, class Number> __device__ inline Row<WIDTH> load_row(const Number* data) {
    return Row<WIDTH>::of([&](int part) {
        return widen(data[min(Row<WIDTH>::position(part), WIDTH - 1)]);
    });
}

template <int WIDTH, class Number> __device__ inline void prefetch_row(const Number* data) {
    if (const int position = blockIdx.x * blockDim.x + threadIdx.x; position < WIDTH)
        prefetch_line(data + position);
}

// Every block computes the row, so the first one stores it.
template <int WIDTH, class Number>
__device__ inline void store_row(Number* data, const Row<WIDTH>& row) {
    if (blockIdx.x == 0)
        each_number<Number>(row, [&](int position, Number number) { data[position] = number; });
}

__device__ inline float exact_sigmoid(float x) {
    return __fdiv_rn(1.0f, __fadd_rn(1.0f, expf(-x)));
}

constexpr int NAN_KEY = 0x7fffffff, NO_KEY = -NAN_KEY;  // above and below that of any number

__device__ inline int mirror_negatives(int bits) { return bits ^ (bits >> 31 & 0x7fffffff); }

// Integers in the order of the floats, with NaN first. A warp compares those in one step.
__device__ inline int order_key(float number) {
    return number != number ? NAN_KEY : mirror_negatives(number == 0 ? 0 : __float_as_int(number));
}

template <int LENGTH, int WIDTH> __device__ inline auto row_sum(const Row<WIDTH>& row) {
    if constexpr (LENGTH == 1) {
        return row;
    } else {
        Row<WIDTH / LENGTH> sums{};
#pragma unroll
        for (int segment = 0; segment < WIDTH / LENGTH; ++segment) {
            float sum = 0;
            row.template each_part<LENGTH>(segment, [&](int part, bool inside) {
                sum = __fadd_rn(sum, inside ? row[part] : 0.0f);
            });
#pragma unroll
            for (int apart = 16; apart; apart /= 2) sum += __shfl_xor_sync(WHOLE_WARP, sum, apart);
            sums.set(segment, sum);
        }
        return sums;
    }
}

template <int LENGTH, int WIDTH> __device__ inline auto row_max(const Row<WIDTH>& row) {
    Row<WIDTH / LENGTH> maxima{};
#pragma unroll
    for (int segment = 0; segment < WIDTH / LENGTH; ++segment) {
        int best = NO_KEY;
        row.template each_part<LENGTH>(segment, [&](int part, bool inside) {
            best = max(best, inside ? order_key(row[part]) : NO_KEY);
        });
        maxima.set(segment, __int_as_float(mirror_negatives(__reduce_max_sync(WHOLE_WARP, best))));
    }
    return maxima;
}

// How many lanes come before this one: those with a greater key, then the lower ones of a tie.
__device__ inline int rank_in_warp(int key) {
    int rank = 0;
#pragma unroll
    for (int lane = 0; lane < 32; ++lane)
        rank += __shfl_sync(WHOLE_WARP, key, lane) > key - (lane < threadIdx.x % 32);
    return rank;
}

// The best COUNT are no less than the COUNT-th of the lanes' own best keys. Few others are, so the
// finalists nearly always fit one to a lane, and are ranked at once. If not, this gives false.
template <int COUNT, int PARTS>
__device__ inline bool rank_finalists(const int (&keys)[PARTS], Row<COUNT>& chosen) {
    __shared__ struct {
        int keys[32], positions[32], ranked[32];
    } of_warp[MOST_ROWS];
    auto& finalists = of_warp[threadIdx.x / 32];
    const int lane = threadIdx.x % 32;
    int key = keys[0], position = lane;
    __syncwarp();
    if constexpr (PARTS > 1) {
#pragma unroll
        for (int part = 1; part < PARTS; ++part) key = max(key, keys[part]);
        const int least = __reduce_min_sync(WHOLE_WARP, rank_in_warp(key) < COUNT ? key : NAN_KEY);
        int count = 0;
#pragma unroll
        for (int part = 0; part < PARTS; ++part) {
            const uint32 passing = __ballot_sync(WHOLE_WARP, keys[part] >= least);
            const int place = count + __popc(passing & (1u << lane) - 1);
            if (keys[part] >= least && place < 32) {
                finalists.keys[place] = keys[part];
                finalists.positions[place] = part * 32 + lane;
            }
            count += __popc(passing);
        }
        if (count > 32) return false;
        __syncwarp();
        key = lane < count ? finalists.keys[lane] : NO_KEY;
        position = finalists.positions[lane];
    }
    finalists.ranked[rank_in_warp(key)] = position;
    __syncwarp();
    chosen.parts[0] = finalists.ranked[min(lane, COUNT - 1)];
    return true;
}

template <int LENGTH, int COUNT, int WIDTH>
__device__ inline auto row_largest(const Row<WIDTH>& row) {
    Row<WIDTH / LENGTH * COUNT> chosen{};
    int keys[Row<WIDTH>::PARTS];
#pragma unroll
    for (int part = 0; part < row.PARTS; ++part)
        keys[part] = row.position(part) < WIDTH ? order_key(row[part]) : NO_KEY;
    if constexpr (LENGTH == WIDTH && 2 < COUNT && COUNT <= 32)
        if (rank_finalists(keys, chosen)) return chosen;
#pragma unroll 1
    for (int turn = 0; turn < COUNT; ++turn) {
#pragma unroll
        for (int segment = 0; segment < WIDTH / LENGTH; ++segment) {
            int own = NO_KEY, position = WIDTH;
            row.template each_part<LENGTH>(segment, [&](int part, bool inside) {
                own = max(own, inside ? keys[part] : NO_KEY);
            });
            const int best = __reduce_max_sync(WHOLE_WARP, own);
            row.template each_part<LENGTH>(segment, [&](int part, bool inside) {
                position = min(position, inside && keys[part] == own ? row.position(part) : WIDTH);
            });
            position = __reduce_min_sync(WHOLE_WARP, own == best ? position : WIDTH);
            row.template each_part<LENGTH>(segment, [&](int part, bool) {
                keys[part] = row.position(part) == position ? NO_KEY : keys[part];
            });
            chosen.set(segment * COUNT + turn, position - segment * LENGTH);
        }
    }
    return chosen;
}

template <int LENGTH, int COUNT, int WIDTH, int TAKEN>
__device__ inline Row<TAKEN> row_take(const Row<WIDTH>& row, const Row<TAKEN>& positions) {
    return Row<TAKEN>::of([&](int part) {
        const int segment = positions.position(part) / COUNT;
        return row.at(segment * LENGTH + int(positions[part]));
    });
}

template <int WIDTH, int COUNT, int VALUES>
__device__ inline Row<WIDTH> row_put(
    Row<WIDTH> row, const Row<COUNT>& positions, const Row<VALUES>& values
) {
#pragma unroll
    for (int turn = 0; turn < COUNT; ++turn) row.set(int(positions.at(turn)), values.at(turn));
    return row;
}

template <int PICKED, int START, int STEP, int REPEATS, int COUNT, int WIDTH>
__device__ inline Row<PICKED> row_pick(const Row<WIDTH>& row) {
    return Row<PICKED>::of([&](int part) {
        return row.at(Row<PICKED>::position(part) / REPEATS % COUNT * STEP + START);
    });
}

template <int WIDTH, int MORE>
__device__ inline Row<WIDTH + MORE> row_join(const Row<WIDTH>& left, const Row<MORE>& right) {
    return Row<WIDTH + MORE>::of([&](int part) {
        const int position = Row<WIDTH + MORE>::position(part);
        const float from_right = right.at(max(position - WIDTH, 0));
        return position < WIDTH ? left[min(part, left.PARTS - 1)] : from_right;
    });
}
