// From stored codes to 16-bit numbers, two at a time and without a conversion instruction.
//
// A format `F` is a generated struct, with the constants and the pointers of one quantised stack.
#pragma once

#include "vectors.cuh"

enum class Code { none, int8, int4, fp8, fp4 };

// Stands for the format of weights that are not quantised.
struct Dense {
    static constexpr Code CODE = Code::none, ROUNDING = Code::none;
    static constexpr bool GROUPED = false, CHANGES_INPUTS = false;
    static constexpr int PER_BYTE = 1;
};

__device__ constexpr float two_to(int power) { return power ? 2 * two_to(power - 1) : 1; }

// Two 16-bit numbers in a register.
template <class Number> struct Pair {
    static constexpr bool IS_BFLOAT = same_type<Number, bfloat16>;
    static constexpr int MANTISSA = IS_BFLOAT ? 7 : 10, BIAS = IS_BFLOAT ? 127 : 15;
    uint32 bits;

    static __device__ constexpr Pair of_bits(uint32 half) { return {half * 0x10001}; }
    static __device__ constexpr Pair two_to(int power) { return of_bits(BIAS + power << MANTISSA); }
    static __device__ Pair of(Number both) {
        Pair pair;
        asm("mov.b32 %0, {%1, %1};" : "=r"(pair.bits) : "h"(both.bits));
        return pair;
    }

    __device__ Pair operator-(Pair other) const {
        if constexpr (IS_BFLOAT) asm("sub.rn.bf16x2 %0, %1, %0;" : "+r"(other.bits) : "r"(bits));
        else asm("sub.rn.f16x2 %0, %1, %0;" : "+r"(other.bits) : "r"(bits));
        return other;
    }
    __device__ Pair operator*(Pair other) const {
        if constexpr (IS_BFLOAT) asm("mul.rn.bf16x2 %0, %1, %0;" : "+r"(other.bits) : "r"(bits));
        else asm("mul.rn.f16x2 %0, %1, %0;" : "+r"(other.bits) : "r"(bits));
        return other;
    }
};

// (bits & mask) | others. Given two constants, the compiler would take two instructions.
__device__ inline uint32 inset(uint32 bits, uint32 mask, uint32 others) {
    asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(bits) : "r"(mask), "r"(others));
    return bits;
}

// An integer code goes into the mantissa of a number whose last place is 1, which is subtracted.
// A float code keeps its fields, under the wrong bias of the exponent, which a factor puts right.
template <class F, class Number> struct Decoder {
    using Pair = ::Pair<Number>;
    static constexpr bool IS_FP4 = F::CODE == Code::fp4, IS_FLOAT = IS_FP4 || F::CODE == Code::fp8;
    static constexpr int REBIAS = IS_FLOAT ? Pair::BIAS - (IS_FP4 ? 1 : 7) : 0;
    // That factor joins a group's scale where there is room. In bfloat16, the sums take a part.
    static constexpr bool JOINS = F::GROUPED && IS_FLOAT && (Pair::IS_BFLOAT || !IS_FP4);
    static constexpr int DEFERRED = JOINS && Pair::IS_BFLOAT ? 64 : 0;
    static constexpr float SUM_FACTOR = two_to(DEFERRED);

    // What the weights of a group share.
    struct alignas(F::ZEROS ? 4 : 2) Group {
        Number parts[1 + F::ZEROS];

        static __device__ Group of(float scale, float zero) {
            constexpr float JOINED = two_to(JOINS ? REBIAS - DEFERRED : 0);
            constexpr float BASE = F::CODE == Code::int4 ? two_to(Pair::MANTISSA) : 0;
            const uint32 both = pack<Number>(scale * JOINED, F::ZEROS ? BASE + zero : 0);
            Group group = {};
            group.parts[F::ZEROS].bits = both >> 16, group.parts[0].bits = both;
            return group;
        }
    };

    static __device__ Pair integers(uint32 bits, Group group) {
        constexpr uint32 BASE = Pair::two_to(Pair::MANTISSA).bits;
        const Pair zero = Pair::of(group.parts[F::ZEROS]);
        if constexpr (F::CODE == Code::int4) {
            return Pair{inset(bits, 0x000f000f, BASE)} -
                   (F::ZEROS ? zero : Pair{BASE | 0x00080008});
        } else {  // the sign bit weighs -128
            const Pair code =
                Pair{inset(bits, 0x007f007f, BASE)} - Pair{inset(bits, 0x00800080, BASE)};
            return F::ZEROS ? code - zero : code;
        }
    }

    static __device__ Pair floats(uint32 bits) {
        constexpr int WIDTH = IS_FP4 ? 4 : 8, SHIFT = Pair::MANTISSA - (IS_FP4 ? 1 : 3);
        constexpr uint32 SIZES = Pair::of_bits((1 << WIDTH - 1) - 1 << SHIFT).bits;
        constexpr uint32 SIGNS = 0x80008000;
        if constexpr (SHIFT + WIDTH <= 16 - WIDTH)  // one product makes both shifted copies
            return {(bits & 0x000f000f) * (1 << SHIFT | 1 << 16 - WIDTH) & (SIZES | SIGNS)};
        else
            return {inset(bits << 16 - WIDTH, SIGNS, bits << SHIFT & SIZES)};
    }

    // The codes start at bits 0 and 16. Other bits may hold anything.
    static __device__ uint32 decode(uint32 bits, Group group) {
        Pair pair = IS_FLOAT ? floats(bits) : integers(bits, group);
        if constexpr (IS_FLOAT && !JOINS) pair = pair * Pair::two_to(REBIAS);
        return (F::GROUPED ? pair * Pair::of(group.parts[0]) : pair).bits;
    }
};

// Where a weight's factors lie. Those of a GROUPED format's blocks go into the weights, or into
// each part of a sum. The others multiply whole sums.
template <class F> struct Scales {
    // As loaded. Nothing waits for memory until one of these is read.
    struct Stored {
        typename F::Scale scale;
        typename F::Zero zero;
    };

    F format;
    int expert;

    static __device__ uint32 block_of(uint32 row) {
        constexpr uint32 PART = F::ROWS / (1 + F::HALVES), BLOCKS = ceil_div(PART, F::BLOCK_ROWS);
        if constexpr (!F::HALVES || PART % F::BLOCK_ROWS == 0) return row / F::BLOCK_ROWS;
        else return row < PART ? row / F::BLOCK_ROWS : BLOCKS + (row - PART) / F::BLOCK_ROWS;
    }

    __device__ const typename F::Scale* scale_at(int row, uint32 depth) const {
        constexpr uint32 TILES = ceil_div(ceil_div(F::DEPTH, F::BLOCK_DEPTH), 4);
        const uint32 down = block_of(row), along = depth / F::BLOCK_DEPTH;
        const uint32 tile = down / 128 * TILES + along / 4;
        const uint32 cell = tile * 512 + down % 32 * 16 + down / 32 % 4 * 4 + along % 4;
        return F::SWIZZLED ? format.scale.at(expert, cell) : format.scale.at(expert, down, along);
    }

    __device__ const typename F::Zero* zero_at(int row, uint32 depth) const {
        return format.zero.at(expert, block_of(row), depth / F::BLOCK_DEPTH);
    }

    __device__ Stored of_block(int row, int depth, bool exists) const {
        Stored stored = {};
        if (exists) stored.scale = read_only(scale_at(row, depth));
        if (F::ZEROS && exists) stored.zero = read_only(zero_at(row, depth));
        return stored;
    }

    __device__ const typename F::Global* global_at(uint32 row) const {
        const int part = F::INTERLEAVED ? row % 2 : row >= F::ROWS / 2;
        return format.global_scale.at(expert, F::GLOBAL_SCALES == 2 ? part : 0);
    }

    __device__ float of_sum(int row) const {
        const float own = F::GROUPED ? 1 : widen(read_only(scale_at(row, 0)));
        return F::GLOBAL_SCALES ? own * widen(read_only(global_at(row))) : own;
    }
};
