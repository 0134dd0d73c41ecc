// Number types and launch primitives. NVRTC has no headers of its own, and these need none.
#pragma once

using int64 = long long;
using uint32 = unsigned;
using uint64 = unsigned long long;

struct bfloat16 { unsigned short bits; };
struct float16 { unsigned short bits; };
struct float8 { unsigned char bits; };     // E4M3
struct exponent8 { unsigned char bits; };  // E8M0

template <class A, class B> constexpr bool same_type = false;
template <class A> constexpr bool same_type<A, A> = true;

constexpr uint32 WHOLE_WARP = 0xffffffff;

__device__ constexpr int ceil_div(int size, int step) { return (size + step - 1) / step; }

template <class Number> __device__ inline float widen(Number value) {
    if constexpr (same_type<Number, bfloat16>) {
        return __uint_as_float(uint32(value.bits) << 16);
    } else if constexpr (same_type<Number, float16>) {
        float wide;
        asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(value.bits));
        return wide;
    } else if constexpr (same_type<Number, float8>) {
        uint32 pair;
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;"
            : "=r"(pair)
            : "h"(static_cast<unsigned short>(value.bits)));
        return widen(float16{static_cast<unsigned short>(pair)});
    } else if constexpr (same_type<Number, exponent8>) {
        return __uint_as_float(uint32(value.bits) << 23);
    } else {
        return float(value);
    }
}

// To the nearest, ties to even.
template <class Number> __device__ inline Number narrow(float value) {
    Number result;
    if constexpr (same_type<Number, bfloat16>)
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    else if constexpr (same_type<Number, float16>)
        asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
    else
        result = Number(value);
    return result;
}

template <class Number> __device__ inline uint32 pack(float low, float high) {
    uint32 pair;
    if constexpr (same_type<Number, bfloat16>)
        asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else
        asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// These two pass a NaN on, as torch's do.
__device__ inline float minimum(float a, float b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

__device__ inline float maximum(float a, float b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

// Within two units in the last place, as Triton's division is.
__device__ inline float quick_divide(float a, float b) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}

// The packed conversion is four times as fast as the plain one, and its high half is a float.
__device__ inline float round_to_bfloat16(float value) {
    uint32 bits;
    asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(bits) : "f"(value));
    return __uint_as_float(bits);
}

__device__ inline float quick_exp(float x) {
    x *= 1.44269504f;
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

__device__ inline float quick_sigmoid(float x) {
    float value = 1.0f + quick_exp(-x);
    asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
    return value;
}

// The halves of `await_inputs` in the Triton kernels, under the same rules.
__device__ inline void await_earlier_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

__device__ inline void start_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}
