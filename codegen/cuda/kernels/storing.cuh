// Where a grouped GEMM puts its outputs. Its products are transposed, so they pass through shared
// memory. `outputs(line, row)` gives a warp's part of the sixteen rows from `row` on.
#pragma once

#include "layout.cuh"
#include "rounding.cuh"

// Eight neighbouring outputs. The lane beside holds the other eight of sixteen.
struct Eight {
    uint4 bits;
    int64 row;
    int column, expert;
    bool exists;
};

template <class G> struct PlainCells {
    typename G::Number* data;

    __device__ void put(const Eight& eight) const {
        auto* cells = data + eight.row * G::COLUMNS + eight.column;
        if (eight.exists) *reinterpret_cast<uint4*>(cells) = eight.bits;
    }
};

// The inputs of the next projection, whose format is F: codes with their scales, or else numbers.
template <class G, class F, class Cell> struct RoundedCells {
    F format;
    Cell* data;
    float* scales;
    int turn = 0;

    // A block of 128 is a whole job's width, so all the warps meet.
    __device__ float largest_in_job(float own) {
        static_assert(G::GATED && G::GROUPS == 2);
        float* all = reinterpret_cast<float*>(Layout<G>::staging() + 8 * 512) + (turn ^= 128);
        all += threadIdx.x % 32 / 2 * 8;
        if (threadIdx.x % 2 == 0) all[threadIdx.x / 32 - 4] = own;
        sync_group<2>(G::GROUPS + 1);
        const float4 four = reinterpret_cast<float4*>(all)[threadIdx.x % 2];
        own = maximum(maximum(four.x, four.y), maximum(four.z, four.w));
        return maximum(own, __shfl_xor_sync(WHOLE_WARP, own, 1));
    }

    __device__ void put(const Eight& eight) {
        using Numbers = Vector<typename G::Number, 8>;
        const auto [x, y, z, w] = eight.bits;
        const Numbers given = eight.exists ? Numbers{{x, y, z, w}} : Numbers{};
        Run<F, 8> run(format, eight.expert, eight.column, given, eight.exists);
        float scale = 1;
        if constexpr (F::ROUNDING != Code::none) {
            float largest = F::INPUT_BLOCK ? run.template largest<2>() : 0;
            if constexpr (F::INPUT_BLOCK == 128) largest = largest_in_job(largest);
            scale = run.scale_for(format, eight.expert, largest);
        }
        if (!eight.exists) return;
        Cell* cells = data + eight.row * G::COLUMNS + eight.column;
        if constexpr (sizeof(Cell) == 1) {
            constexpr int BLOCK = F::INPUT_BLOCK ? F::INPUT_BLOCK : G::COLUMNS;
            *reinterpret_cast<uint2*>(cells) = run.codes(scale);
            if (eight.column % BLOCK == 0)
                scales[eight.row * ceil_div(G::COLUMNS, BLOCK) + eight.column / BLOCK] = scale;
        } else {
            if constexpr (F::ROUNDING != Code::none) run.round(scale);
            const auto two = [&](int i) { return pack<Cell>(run.values[i], run.values[i + 1]); };
            *reinterpret_cast<uint4*>(cells) = {two(0), two(2), two(4), two(6)};
        }
    }
};

// Each warp writes its own narrow columns. That takes no barrier and next to no shared memory.
template <class G, class Cells> struct WarpSink {
    using L = Layout<G>;

    Cells cells;

    template <class Outputs>
    __device__ __forceinline__ void store(const Job& job, int group, Outputs outputs) {
        const int lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
        const int token = lane / 2, half = lane % 2;
        uint4* staged = reinterpret_cast<uint4*>(L::staging()) + 32 * (4 * group + warp);
        const int part = G::MINGLED ? 4 * half + warp : 2 * warp + half;
        const int column = job.column + group * L::GROUP_LINES * LINE + 8 * part;
        const int64 own = job.first_row + token;
#pragma unroll
        for (int row = 0; row < G::ROWS; row += GRAIN) {
            if (row >= job.height) break;
#pragma unroll
            for (int line = 0; line < L::GROUP_LINES; ++line) {
                write_transposed(shared_address(staged + lane), outputs(line, row));
                __syncwarp();
                const uint4 eight = staged[token / 8 * 16 + half * 8 + token % 8];
                __syncwarp();
                const bool exists = row + token < job.height && column + line * LINE < G::COLUMNS;
                cells.put({eight, own + row, column + line * LINE, job.expert, exists});
            }
        }
    }

    __device__ void drain() const {}
};

template <class G, class Cells> __device__ WarpSink<G, Cells> warp_sink(Cells cells) {
    return {cells};
}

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
