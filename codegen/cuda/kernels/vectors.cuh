// Reading memory: stacks by their strides, and neighbouring numbers at once.
#pragma once

#include "basics.cuh"

// Weights or scales [experts, rows, depth], or a bias [experts, rows], which may be null.
template <class Number> struct Stack {
    const Number* data;
    int64 expert_stride, row_stride, depth_stride;

    __device__ const Number* at(int expert, int row, int depth = 0) const {
        return data + expert * expert_stride + row * row_stride + depth * depth_stride;
    }

    __device__ float bias(int expert, int row) const {
        return data ? widen(*at(expert, row)) : 0.0f;
    }
};

// A number that no kernel of the call writes.
template <class Number> __device__ inline Number read_only(const Number* data) {
    if constexpr (requires { data->bits; }) return {__ldg(&data->bits)};
    else return __ldg(data);
}

// They stay packed in registers.
template <class Number, int COUNT> struct alignas(COUNT * sizeof(Number) < 16 ? 8 : 16) Vector {
    static constexpr int PER_WORD = 4 / sizeof(Number);
    uint32 words[COUNT / PER_WORD];

    __device__ float operator[](int index) const {
        const uint32 word = words[index / PER_WORD];
        if constexpr (same_type<Number, float>)
            return __uint_as_float(word);
        else if constexpr (same_type<Number, bfloat16>)
            return __uint_as_float(index % 2 ? word & 0xffff0000 : word << 16);
        else
            return widen(Number{static_cast<unsigned short>(index % 2 ? word >> 16 : word)});
    }

    // For data of any stride and alignment. Zeros follow the first `count` numbers.
    static __device__ Vector gather(const Number* data, int64 stride, int count) {
        Vector vector{};
#pragma unroll
        for (int index = 0; index < COUNT; ++index) {
            if (index >= count) continue;
            if constexpr (same_type<Number, float>)
                vector.words[index] = __float_as_uint(data[index * stride]);
            else
                vector.words[index / 2] |= uint32(data[index * stride].bits) << index % 2 * 16;
        }
        return vector;
    }
};

// 16 aligned bytes that this block will not need again, and that no thread of the launch writes.
__device__ inline void load_once(uint32 (&words)[4], const void* data) {
    asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "l"(data));
}
