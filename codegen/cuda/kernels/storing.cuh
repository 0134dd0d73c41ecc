// Where a grouped GEMM puts its outputs. Its products are transposed, so they pass through shared
// memory. `outputs(line, row)` gives a warp's part of the sixteen rows from `row` on.
#pragma once

#include "layout.cuh"

// Each warp writes its own narrow columns. That takes no barrier and next to no shared memory.
template <class G> struct WarpSink {
    using L = Layout<G>;

    typename G::Number* data;

    template <class Outputs>
    __device__ __forceinline__ void store(const Job& job, int group, Outputs outputs) {
        const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
        const int token = lane / 2, half = lane % 2;
        uint4* staged = reinterpret_cast<uint4*>(L::staging()) + 32 * (4 * group + warp);
        const int part = G::MINGLED ? 4 * half + warp : 2 * warp + half;
        const int column = job.column + group * L::GROUP_LINES * LINE + 8 * part;
        auto* target = data + int64(job.first_row + token) * G::COLUMNS + column;
#pragma unroll
        for (int row = 0; row < G::ROWS; row += GRAIN) {
            if (row >= job.height) break;
#pragma unroll
            for (int line = 0; line < L::GROUP_LINES; ++line) {
                write_transposed(shared_address(staged + lane), outputs(line, row));
                __syncwarp();
                const uint4 eight = staged[token / 8 * 16 + half * 8 + token % 8];
                __syncwarp();
                auto* cells = target + int64(row) * G::COLUMNS + line * LINE;
                if (row + token < job.height && column + line * LINE < G::COLUMNS)
                    *reinterpret_cast<uint4*>(cells) = eight;
            }
        }
    }

    __device__ void drain() const {}
};

// The group stages whole lines, a piece at a time, and they leave while it starts its next job.
template <class G> struct TmaSink {
    using L = Layout<G>;

    const TensorMap* map;
    int piece = 0;

    static constexpr int PIECE_BYTES = L::GROUP_LINES * G::PIECE_ROWS * LINE_BYTES;
    static constexpr int PIECES = G::STAGING_BYTES / (G::GROUPS * PIECE_BYTES);

    template <class Outputs>
    __device__ __forceinline__ void store(const Job& job, int group, Outputs outputs) {
        const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
        const uint32 own = swizzled(lane / 16 * 8 + lane % 8, 2 * warp + lane / 8 % 2);
        const bool leads = uniform(warp) == 0;
#pragma unroll
        for (int first = 0; first < G::ROWS; first += G::PIECE_ROWS) {
            if (first >= job.height) break;
            const auto staged = [&](int line, int row) {
                const char* start = L::staging() + (group * PIECES + piece) * PIECE_BYTES;
                return shared_address(start) + (line * G::PIECE_ROWS + row - first) * LINE_BYTES;
            };
            if (leads && elected()) await_stores<PIECES - 1>();
            sync_group(group);
#pragma unroll
            for (int row = first; row < first + G::PIECE_ROWS && row < G::ROWS; row += GRAIN) {
                if (row >= job.height) break;
#pragma unroll
                for (int line = 0; line < L::GROUP_LINES; ++line)
                    write_transposed(staged(line, row) + own, outputs(line, row));
            }
            show_to_async_units();
            sync_group(group);
            if (leads && elected()) {
                // The map has two row dimensions. The box overhangs the first by the rows to drop.
                const int rows = min(G::PIECE_ROWS, job.height - first);
                const int end = job.first_row + first + rows;
#pragma unroll
                for (int line = 0; line < L::GROUP_LINES; ++line) {
                    const int column = job.column + (group * L::GROUP_LINES + line) * LINE;
                    Box{map, column, G::PIECE_ROWS - rows, end}.store(staged(line, first));
                }
                commit_stores();
            }
            piece = piece + 1 == PIECES ? 0 : piece + 1;
        }
    }

    __device__ void drain() const { await_stores<0>(); }
};
