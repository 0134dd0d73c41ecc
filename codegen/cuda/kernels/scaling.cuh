// The scales that travel with each stage of the grouped GEMM.
//
// Their rows are too short and too oddly aligned for TMA. The loading warps have time to spare, so
// they read any layout and dtype, and leave each scale ready for use.
#pragma once

#include "layout.cuh"

template <class G, bool GROUPED = G::Format::GROUPED> struct GroupLoader {
    __device__ GroupLoader(const G&, const Job&, int) {}
    __device__ void store(typename Layout<G>::Stage) const {}
};

template <class G> struct GroupLoader<G, true> {
    using L = Layout<G>;
    using F = typename G::Format;

    static constexpr int PASSES = L::PANELS * PANEL_ROWS * G::STAGE_GROUPS / GROUP_THREADS;
    typename Scales<F>::Stored stored[PASSES];

    __device__ GroupLoader(const G& operands, const Job& job, int step) {
        const int group = step * G::STAGE_GROUPS + threadIdx.x % G::STAGE_GROUPS;
        const int depth = group * (L::STAGE_DEPTH / G::STAGE_GROUPS);
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            const uint32 line =
                (pass * GROUP_THREADS + threadIdx.x % GROUP_THREADS) / G::STAGE_GROUPS;
            const int panel = line / PANEL_ROWS;
            const int row = L::weight_row(job.column, panel) + line % PANEL_ROWS;
            const bool exists = row < G::COLUMNS && depth < G::DEPTH;
            stored[pass] = Scales<F>{operands.format(panel % 2), job.expert}.of_block(
                operands.stack_row(panel % 2, row), depth, exists);
        }
    }

    __device__ void store(typename L::Stage stage) const {
#pragma unroll
        for (int pass = 0; pass < PASSES; ++pass) {
            auto& group = stage.groups()[pass * GROUP_THREADS + threadIdx.x];
            const auto [scale, zero] = stored[pass];
            if constexpr (G::DECODES) group = L::Group::of(widen(scale), widen(zero));
            else group = widen(scale);
        }
        sync_group(G::GROUPS);
        if (threadIdx.x == 0) stage.full().arrive();
    }
};

// Those of the inputs, where tensor cores multiply codes. A thread takes every 128th row.
template <class G> struct RowScaleLoader {
    using L = Layout<G>;

    static constexpr int PASSES = G::MULTIPLIES_CODES ? ceil_div(G::ROWS, GROUP_THREADS) : 1;
    int rows[PASSES];

    template <class Locate> __device__ explicit RowScaleLoader(Locate locate) {
#pragma unroll
        for (int pass = 0; pass < PASSES * G::MULTIPLIES_CODES; ++pass)
            rows[pass] = locate(pass * GROUP_THREADS + threadIdx.x);
    }

    __device__ void load(const G& operands, typename L::Stage stage, int step) const {
        if constexpr (G::MULTIPLIES_CODES) {
            if (!G::Format::GROUPED && step + 1 < L::STEPS) return;
#pragma unroll
            for (int each = 0; each < PASSES * L::SCALED_SLICES; ++each) {
                const int pass = each % PASSES, slice = each / PASSES;
                const int block = min(step * G::SLICES + slice, G::INPUT_BLOCKS - 1);
                const uint64 row = uint32(rows[pass]) / G::SLOTS_PER_ROW;
                float* target = stage.row_scales(slice) + pass * GROUP_THREADS + threadIdx.x;
                if (rows[pass] >= 0)
                    copy_word_async(
                        shared_address(target), operands.row_scales + row * G::INPUT_BLOCKS + block
                    );
            }
        }
    }
};
