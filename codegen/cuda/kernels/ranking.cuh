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

__device__ inline uint64 key_in(int bin, float logit, uint32 rank) {
    uint64 bits = descending_bits(__float_as_uint(logit));
    return uint64(bin) << BIN_SHIFT | bits << RANK_BITS | rank;
}

struct Window {
    uint64 first, last;

    __device__ bool holds(uint64 key) const { return first <= key && key <= last; }
    __device__ bool holds(Window other) const { return first <= other.first && other.last <= last; }
    __device__ bool is_whole() const { return last - first == LAST_KEY; }
};

template <class Rules> struct Ranking {
    using Number = typename Rules::Number;
    static constexpr int PER_LANE = 4, STRIP = 32 * PER_LANE, FIRST_STEP = 120 << 7;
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
    // A NaN stays, and fails every comparison.
    __device__ float logit_of(Number entry, int token) const {
        float logit = widen(narrow<typename Rules::Rounding>(fmaf(widen(entry), scale, 0.0f)));
        if constexpr (!same_type<typename Rules::Rounding, float>) logit += 0.0f;
        bool exists = Rules::SIZE % Rules::GROUP == 0 || token < Rules::SIZE;
        return exists ? minimum(logit, LARGEST) : minus_infinity();
    }

    // There are 128 to an octave, for distances of 2^-7 to 2^9 before the temperature.
    __device__ int bin_of(float logit) const {
        int steps = __float_as_uint((top - logit) * fabsf(temperature)) >> 16;
        return min(max(steps - FIRST_STEP, 0), BINS - 1);
    }

    __device__ uint64 key_of(float logit, uint32 rank) const {
        return key_in(bin_of(logit), logit, rank);
    }

    // Their logits lie just outside the bin's, so that a window has few keys that no token can
    // have.
    __device__ Window window_of(int bin) const {
        auto edge = [&](int steps, float slack) {
            return top - __uint_as_float((steps + FIRST_STEP) << 16) * fabsf(scale) * slack;
        };
        const float high = bin ? edge(bin, 0.9999f) : top;
        const float low = bin < BINS - 1 ? edge(bin + 1, 1.0001f) : -LARGEST;
        return {key_in(bin, high + 0.0f, 0), key_in(bin, fmaxf(low, -LARGEST), ALL_TIES)};
    }

    __device__ float mass_of(float logit) const { return quick_exp(logit - top); }
};
