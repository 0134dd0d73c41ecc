// A row of logits, and keys that ascend from its best token.
#pragma once

#include "team.cuh"

// From its high end, a key has a bin by the distance from the best logit, the logit itself, and a
// rank among equal logits. The bin orders nothing new, but it spreads a row over the first digit.
constexpr int DIGIT_BITS = 11, BINS = 1 << DIGIT_BITS;
constexpr int RANK_BITS = 21, BIN_SHIFT = 64 - DIGIT_BITS;
constexpr uint64 ALL_TIES = (1 << RANK_BITS) - 1, LAST_KEY = ~0ull;
constexpr float LARGEST = 3.40282347e38f;

__device__ inline float minus_infinity() { return __uint_as_float(0xff800000); }

// Between a float's bits and a number that falls as the float rises.
__device__ inline uint32 descending_bits(uint32 bits) {
    return bits >> 31 ? bits : bits ^ 0x7fffffff;
}

__device__ inline float logit_in(uint64 key) {
    return __uint_as_float(descending_bits(uint32(key >> RANK_BITS)));
}

template <class Rules> struct Ranking {
    using Number = typename Rules::Number;
    static constexpr int PER_LANE = 4, STRIP = 32 * PER_LANE;
    struct alignas(Rules::VECTORS ? PER_LANE * sizeof(Number) : sizeof(Number)) Entries {
        Number each[PER_LANE];
    };

    const Number* data;
    float temperature, scale, top;

    // Among equal logits. It is its own inverse.
    static __device__ int token_by_rank(int rank) {
        return Rules::HIGH_IDS_FIRST ? Rules::SIZE - 1 - rank : rank;
    }

    // Of a lane's entries in the strip that starts at token `first`.
    static __device__ int token_of(int first, int entry) {
        return first + (Rules::VECTORS ? PER_LANE * own_lane() + entry : own_lane() + 32 * entry);
    }

    // Past the end, a lane reads the row's last tokens again.
    __device__ Entries read(int first) const {
        if constexpr (Rules::VECTORS)
            return *reinterpret_cast<const Entries*>(
                data + min(token_of(first, 0), Rules::SIZE - PER_LANE));
        Entries entries;
        for (int entry = 0; entry < PER_LANE; ++entry)
            entries.each[entry] = data[min(token_of(first, entry), Rules::SIZE - 1)];
        return entries;
    }

    // With the bits that `logits_at` gives in the Triton kernels, but for the sign of a zero.
    __device__ float logit_of(Number entry, int token) const {
        float logit = widen(narrow<typename Rules::Rounding>(fmaf(widen(entry), scale, 0.0f)));
        if constexpr (!same_type<typename Rules::Rounding, float>) logit += 0.0f;
        bool exists = Rules::SIZE % STRIP == 0 || token < Rules::SIZE;
        return exists ? fminf(fmaxf(logit, minus_infinity()), LARGEST) : minus_infinity();
    }

    // There are 128 to an octave, for distances of 2^-7 to 2^9 before the temperature.
    __device__ int bin_of(float logit) const {
        int steps = __float_as_uint((top - logit) * fabsf(temperature)) >> 16;
        return min(max(steps - (120 << 7), 0), BINS - 1);
    }

    __device__ uint64 key_of(float logit, uint32 rank) const {
        uint64 bits = descending_bits(__float_as_uint(logit));
        return uint64(bin_of(logit)) << BIN_SHIFT | bits << RANK_BITS | rank;
    }

    __device__ float mass_of(float logit) const { return quick_exp(logit - top); }
};
