// A lane's part of a matrix-vector product with quantised weights.
//
// Decoding takes most of the arithmetic that there is time for, so tensor cores do the sums. Each
// lane gives its own weights and its own inputs, and the diagonal holds the sums of four lanes.
#pragma once

#include "rounding.cuh"
#include "warp.cuh"

__device__ inline void prefetch_bytes(const void* data, int count) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(data), "r"(count));
}

template <class Number>
__device__ inline void
multiply_pairs(float (&sums)[4], const uint32 (&weights)[4], const uint32* inputs) {
#define MULTIPLY_PAIRS(TYPE)                                                                       \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                             \
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                          \
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])                               \
        : "r"(weights[0]), "r"(weights[1]), "r"(weights[2]), "r"(weights[3]), "r"(inputs[0]),      \
          "r"(inputs[1]))
    if constexpr (same_type<Number, bfloat16>) MULTIPLY_PAIRS("bf16");
    else MULTIPLY_PAIRS("f16");
}

// The scales of one vector of codes.
template <class F, bool CODED = F::CODE != Code::none> struct Groups {};

template <class F> struct Groups<F, true> {
    static constexpr int COUNT = F::BLOCK_DEPTH % 32 ? F::PER_BYTE : 1;
    typename Scales<F>::Stored each[COUNT];

    __device__ void load(Scales<F> scales, int row, int depth, bool exists) {
#pragma unroll
        for (int i = 0; i < COUNT; ++i) each[i] = scales.of_block(row, depth + 16 * i, exists);
    }
};

// A warp starts to bring some rows into L2, with their scales.
template <class F, class Byte>
__device__ inline void
prefetch_rows(const Byte* codes, int64 stride, Scales<F> scales, int first, int rows) {
    constexpr int BYTES = F::DEPTH / F::PER_BYTE;
    constexpr int SECTOR_DEPTH =
        (F::SWIZZLED ? 4 : 32 / sizeof(typename F::Scale)) * F::BLOCK_DEPTH;
    if (stride == BYTES && threadIdx.x % 32 == 0 && rows > 0) prefetch_bytes(codes, rows * BYTES);
#pragma unroll 1
    for (int row = threadIdx.x % 32; row < rows; row += 32) {
        if (stride != BYTES) prefetch_bytes(codes + row * stride, BYTES);
        if (F::GLOBAL_SCALES) prefetch_line(scales.global_at(first + row));
#pragma unroll 4
        for (int depth = 0; depth < F::DEPTH; depth += SECTOR_DEPTH) {
            prefetch_line(scales.scale_at(first + row, depth));
            if (F::ZEROS) prefetch_line(scales.zero_at(first + row, depth));
        }
    }
}

// The sums of an even number of rows, in one task.
template <class Shape> struct CodedSums {
    using F = typename Shape::Format;
    using Number = typename Shape::Input;
    using Decoder = ::Decoder<F, Number>;

    // A pair is code i of a word, and the one half a word later.
    static constexpr int ROWS = Shape::patch_rows, WORD_PAIRS = 2 * F::PER_BYTE;
    static constexpr int CODES = 8 * WORD_PAIRS;

    F format;
    int expert;
    const Number* input;
    float factors[ROWS], tiles[ROWS / 2][4] = {}, largest = 0;

    __device__ auto run(int depth, bool exists) const {
        Vector<Number, 16> given = {};
        if (exists) given = *reinterpret_cast<const decltype(given)*>(input + depth);
        return Run<F, 16>(format, expert, depth, given, exists);
    }

    // `row` is the lane's first, of which `rows` exist.
    __device__ CodedSums(const F& format, int expert, const Number* input, int row, int rows)
        : format(format), expert(max(expert, 0)), input(input) {
#pragma unroll
        for (int i = 0; i < ROWS; ++i)
            factors[i] = i < rows ? Scales<F>{format, expert}.of_sum(row + i) : 0;
        if constexpr (F::ROUNDING != Code::none && !F::STATIC_SCALES && F::INPUT_BLOCK == 0) {
#pragma unroll 4
            for (int start = 0; start < F::DEPTH; start += 32 * 16) {
                const int depth = start + threadIdx.x % 32 * 16;
                largest = maximum(
                    largest, run(depth, depth < F::DEPTH && expert >= 0).template largest<1>()
                );
            }
            largest = __uint_as_float(__reduce_max_sync(WHOLE_WARP, __float_as_uint(largest)));
        }
    }

    __device__ Vector<Number, CODES> paired_inputs(int depth, bool exists) const {
        Vector<Number, CODES> pairs, given = {};
        if constexpr (F::CHANGES_INPUTS) {
            static_assert(F::INPUT_BLOCK <= CODES * Shape::lanes);
            auto first = run(depth, exists), last = run(depth + CODES - 16, exists);
            if constexpr (F::ROUNDING != Code::none) {
                constexpr int LANES = F::INPUT_BLOCK / CODES;
                float sizes[2] = {first.template largest<LANES>(), last.template largest<LANES>()};
                if (F::INPUT_BLOCK != 16)
                    sizes[0] = sizes[1] = F::INPUT_BLOCK ? maximum(sizes[0], sizes[1]) : largest;
                first.round(first.scale_for(format, expert, sizes[0]));
                last.round(last.scale_for(format, expert, sizes[1]));
            }
#pragma unroll
            for (int pair = 0; pair < CODES / 2; ++pair) {
                const float* values = (pair < 8 ? first : last).values;
                const int low = pair % 8 / WORD_PAIRS * 2 * WORD_PAIRS + pair % WORD_PAIRS;
                pairs.words[pair] = pack<Number>(values[low], values[low + WORD_PAIRS]);
            }
        } else {
            if (exists) given = *reinterpret_cast<const decltype(given)*>(input + depth);
#pragma unroll
            for (int pair = 0; pair < CODES / 2; ++pair) {
                const uint32* words =
                    given.words + pair / WORD_PAIRS * WORD_PAIRS + pair % WORD_PAIRS / 2;
                pairs.words[pair] =
                    __byte_perm(words[0], words[WORD_PAIRS / 2], pair % 2 ? 0x7632 : 0x5410);
            }
        }
        return pairs;
    }

    template <class Codes>
    __device__ void
    add(const Codes (&codes)[ROWS], const Groups<F> (&groups)[ROWS], int depth, bool exists) {
        const auto inputs = paired_inputs(depth, exists);
        const auto weights = [&](int row, int pair) {
            const auto [scale, zero] = groups[row].each[pair * 2 * Groups<F>::COUNT / CODES];
            const uint32 bits =
                codes[row].words[pair / WORD_PAIRS] >> pair % WORD_PAIRS * 16 / WORD_PAIRS;
            return Decoder::decode(bits, Decoder::Group::of(widen(scale), widen(zero)));
        };
#pragma unroll
        for (int pair = 0; pair < CODES / 2; pair += 2)
#pragma unroll
            for (int row = 0; row < ROWS; row += 2)
                multiply_pairs<Number>(
                    tiles[row / 2],
                    {weights(row, pair), weights(row + 1, pair), weights(row, pair + 1),
                     weights(row + 1, pair + 1)},
                    inputs.words + pair
                );
    }

    // The lane's share of each row's sum.
    __device__ void read(float (&sums)[ROWS]) const {
        const int quad = threadIdx.x % 32 / 4;
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
            const float* two = tiles[row / 2] + row % 2 * 2;
            const float sum = (quad % 2 ? two[1] : two[0]) * Decoder::SUM_FACTOR * factors[row];
            sums[row] = threadIdx.x % 4 == quad / 2 ? sum : 0;
        }
    }
};
