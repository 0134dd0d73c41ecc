// Smoothing and rounding a projection's inputs, bit for bit as `Format.prepared` does.
#pragma once

#include "codes.cuh"
#include "vectors.cuh"

__device__ inline unsigned short to_fp8(float low, float high) {
    unsigned short bytes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(bytes) : "f"(high), "f"(low));
    return bytes;
}

template <Code CODE> __device__ inline float nearest(float value) {
    if constexpr (CODE == Code::fp8) {
        return widen(float8{static_cast<unsigned char>(to_fp8(value, 0))});
    } else if constexpr (CODE == Code::int8) {
        return rintf(minimum(maximum(value, -128), 127));
    } else {  // beside `large`, the last place of a float is the step between two codes
        const float size = minimum(fabsf(value), 6);
        const float large = fmaxf(__uint_as_float(__float_as_uint(size) & 0x7f800000), 1) * 0x1p22f;
        return copysignf(__fadd_rn(size, large) - large, value);
    }
}

// COUNT neighbouring inputs of one row.
template <class F, int COUNT> struct Run {
    float values[COUNT];

    template <class Number>
    __device__
    Run(const F& format, int expert, int depth, Vector<Number, COUNT> given, bool exists) {
        Vector<typename F::Smoothing, COUNT> factors = {};
        const auto* own = format.smoothing + (F::SMOOTHINGS > 1 ? expert : 0) * int64(F::DEPTH);
        if (F::SMOOTHINGS && exists)
            factors = *reinterpret_cast<const decltype(factors)*>(own + depth);
#pragma unroll
        for (int i = 0; i < COUNT; ++i)
            values[i] = F::SMOOTHINGS ? __fmul_rn(given[i], factors[i]) : given[i];
    }

    // The largest size among that many neighbouring lanes.
    template <int LANES> __device__ float largest() const {
        float most = 0;
#pragma unroll
        for (int i = 0; i < COUNT; ++i) most = maximum(most, fabsf(values[i]));
#pragma unroll
        for (int apart = 1; apart < LANES; apart *= 2)
            most = maximum(most, __shfl_xor_sync(WHOLE_WARP, most, apart));
        return most;
    }

    static __device__ float scale_for(const F& format, int expert, float largest) {
        constexpr double TOP = F::ROUNDING == Code::fp8 ? 448 : F::ROUNDING == Code::int8 ? 127 : 6;
        const auto* given = format.input_scale + (F::STATIC_SCALES > 1 ? expert : 0);
        const float fixed = F::STATIC_SCALES ? widen(read_only(given)) : 1;
        float scale = F::STATIC_SCALES ? fixed : __fmul_rn(largest, float(1 / TOP));
        if constexpr (F::ROUNDING == Code::fp4)
            scale =
                nearest<Code::fp8>(__fmul_rn(largest, float(1 / TOP)) * __frcp_rn(fixed)) * fixed;
        return maximum(scale, 0x1p-100f);
    }

    __device__ void round(float scale) {
        const float inverse = __frcp_rn(scale);
#pragma unroll
        for (float& value : values) value = nearest<F::ROUNDING>(__fmul_rn(value, inverse)) * scale;
    }

    __device__ uint2 codes(float scale) const {
        static_assert(COUNT == 8);
        const float inverse = __frcp_rn(scale);
        const auto two = [&](int i) -> uint32 {
            const float low = __fmul_rn(values[i], inverse),
                        high = __fmul_rn(values[i + 1], inverse);
            if constexpr (F::ROUNDING == Code::fp8) return to_fp8(low, high);
            else
                return int(nearest<Code::int8>(low)) & 255 | (int(nearest<Code::int8>(high)) & 255)
                                                                 << 8;
        };
        return {two(0) | two(2) << 16, two(4) | two(6) << 16};
    }
};
