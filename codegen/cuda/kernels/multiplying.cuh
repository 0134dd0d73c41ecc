// What a group of warps does with one stage of the grouped GEMM, for each kind of weights.
//
// sums[panel][4 j + 2 h + i] is for weight row 16 warp + 8 h + lane / 4,
// and for token 8 j + 2 (lane % 4) + i.
#pragma once

#include "layout.cuh"

template <int> struct Height {};  // selects a product instruction

// The weight row of a panel that the thread's sums belong to, for h = 0.
__device__ inline int own_row() { return threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4; }

template <class G, int HEIGHT> struct StageProducts {
    using L = Layout<G>;

    typename L::Stage stage;
    int group;
    bool is_first;  // of its job

    // Tensor cores read both operands where they lie.
    template <class Sums> __device__ __forceinline__ void as_stored(Sums& sums) const {
        constexpr int WEIGHT_STEP = G::TRANSPOSED ? 16 * LINE_BYTES : 32;  // for one product
        const Operand panels(stage.panel(0, 2 * group)), rows(stage.rows(0));
        begin_products();
#pragma unroll
        for (int each = 0; each < 8 * G::SLICES; ++each) {
            const int panel = each % 2, k = each / 2 % 4, slice = each / 8;
            const uint64 left = panels.at(L::panel_offset(slice, panel) + k * WEIGHT_STEP);
            const uint64 right = rows.at(slice * L::ROWS_BYTES + k * 32);
            const bool adds = !is_first || each > 1;
            if constexpr (G::MULTIPLIES_CODES)
                G::multiply_codes(Height<HEIGHT>(), sums[panel], left, right, adds);
            else
                G::template multiply<G::TRANSPOSED>(
                    Height<HEIGHT>(), sums[panel], left, right, adds
                );
        }
        await_products<0>();  // meanwhile the other group keeps the tensor cores busy
    }

    // Calls `visit(index of a sum, its h, its token's scale)`.
    template <class Visit> __device__ __forceinline__ void each_sum(int slice, Visit visit) const {
        const float2* scales = reinterpret_cast<float2*>(stage.row_scales(slice)) + threadIdx.x % 4;
#pragma unroll
        for (int j = 0; j < HEIGHT / 8; ++j) {
            const float2 two = scales[4 * j];
#pragma unroll
            for (int h = 0; h < 2; ++h)
                visit(4 * j + 2 * h, h, two.x), visit(4 * j + 2 * h + 1, h, two.y);
        }
        __syncwarp();  // one lane releases the stage
    }

    // Products of integers leave their bits in the same registers.
    static __device__ float value_of(float sum) {
        return G::Format::CODE == Code::int8 ? __float_as_int(sum) : sum;
    }

    // Finish the sums of codes. A job's last stage has the scales of its rows.
    template <class Sums>
    __device__ __forceinline__ void scale(Sums& sums, const float (&factors)[2][2]) const {
        each_sum(0, [&](int i, int h, float scale) {
#pragma unroll
            for (int panel = 0; panel < 2; ++panel)
                sums[panel][i] = __fmul_rn(value_of(sums[panel][i]), factors[panel][h] * scale);
        });
    }

    // Codes whose scales change with each slice. So each slice has sums of its own.
    template <class Sums> __device__ __forceinline__ void in_blocks(Sums& sums) const {
        const Operand panels(stage.panel(0, 2 * group)), rows(stage.rows(0));
#pragma unroll
        for (int each = 0; each < 2 * G::SLICES; ++each) {
            const int panel = each % 2, slice = each / 2;
            float parts[HEIGHT / 2];
            begin_products();
#pragma unroll
            for (int k = 0; k < 4; ++k)
                G::multiply_codes(
                    Height<HEIGHT>(), parts, panels.at(L::panel_offset(slice, panel) + k * 32),
                    rows.at(slice * L::ROWS_BYTES + k * 32), k > 0
                );
            const float* own = groups(panel, 0) + slice;
            const float factors[2] = {own[0], own[G::ROWS_SHARE_SCALES ? 0 : 8 * G::STAGE_GROUPS]};
            await_products<0>();
#pragma unroll
            for (auto& part : parts) pin(part);
            each_sum(slice, [&](int i, int h, float scale) {
                sums[panel][i] = fmaf(value_of(parts[i]), factors[h] * scale, sums[panel][i]);
            });
        }
    }

    __device__ const auto* groups(int panel, int h) const {
        return stage.groups() +
               ((2 * group + panel) * PANEL_ROWS + own_row() + 8 * h) * G::STAGE_GROUPS;
    }

    // Each thread decodes its part of the left operand, while the product before is running.
    template <class Sums> __device__ __forceinline__ void decoded(Sums& sums) const {
        using F = typename G::Format;
        constexpr int PAIR_BYTES = 2 / F::PER_BYTE, COUNT = F::GROUPED ? G::STAGE_GROUPS : 1;
        constexpr int GROUPS_BYTES = COUNT * sizeof(typename L::Group);
        struct alignas(GROUPS_BYTES < 16 ? GROUPS_BYTES : 16) OfRow {
            typename L::Group each[COUNT];
        };
        OfRow held[4] = {};
#pragma unroll
        for (int line = 0; line < 4 * F::GROUPED; ++line)
            held[line] = *reinterpret_cast<const OfRow*>(groups(line / 2, line % 2));

        const uint32 start = own_row() * L::BOX_BYTES, swizzle = start / 8 & L::BOX_BYTES - 16;
        const uint32 own =
            stage.panel(0, 2 * group) + start + swizzle + threadIdx.x % 4 * PAIR_BYTES;
        const Operand rows(stage.rows(0));
#pragma unroll
        for (int each = 0; each < 2 * G::SLICES; ++each) {
            const int panel = each % 2, slice = each / 2;
            Matrices weights[4];
#pragma unroll
            for (int pair = 0; pair < 16; ++pair) {
                const int h = pair % 2, depth = slice * LINE + pair / 2 * 8;
                const int byte = depth / F::PER_BYTE;
                const int offset =
                    L::panel_offset(byte / L::BOX_BYTES, panel) + 8 * h * L::BOX_BYTES;
                const uint32 bits = read_shared<PAIR_BYTES>(
                    (own ^ byte % L::BOX_BYTES / 16 * 16) + offset + byte % 16
                );
                weights[pair / 4].pairs[pair % 4] = Decoder<F, typename G::Number>::decode(
                    F::PER_BYTE == 2 ? bits * 0x1001 : __byte_perm(bits, 0, 0x4140),
                    held[2 * panel + h].each[depth * COUNT / L::STAGE_DEPTH]);
            }
#pragma unroll
            for (int pair = 0; pair < 16; ++pair) pin(weights[pair / 4].pairs[pair % 4]);
            begin_products();
#pragma unroll
            for (int k = 0; k < 4; ++k)
                G::multiply_held(
                    Height<HEIGHT>(), sums[panel], weights[k].pairs,
                    rows.at(slice * L::ROWS_BYTES + k * 32), !is_first || slice + k > 0
                );
            if (each + 1 < 2 * G::SLICES) await_products<1>();
        }
        await_products<0>();
    }
};
