// LoRA's second factors, as stages that follow the last of each job.
//
// A piece is 16 ranks of one branch for one adapter: its factor as the panels, a line for each
// rank, and the shrunk inputs as the rows. Those of the tile's other adapters are zero.
#pragma once

#include "layout.cuh"

template <class G, bool ADAPTED = (G::LANES > 0)> struct Expander {
    __device__ Expander(const G&, const Job&) {}
    __device__ void run(typename Layout<G>::Stage&) const {}
};

template <class G> struct Expander<G, true> {
    using L = Layout<G>;
    using Number = typename G::Number;
    using Stage = typename L::Stage;

    static constexpr int HELD = ceil_div(G::ROWS, 32);

    const G& operands;
    const Job& job;
    int adapters[HELD];  // of row 32 i + lane, so that each warp knows all the tile's

    __device__ Expander(const G& operands, const Job& job) : operands(operands), job(job) {
#pragma unroll
        for (int i = 0; i < HELD; ++i) {
            const int row = 32 * i + threadIdx.x % 32;
            adapters[i] = G::ADAPTERS;
            if (row < job.height) adapters[i] = operands.row_adapters[job.first_row + row];
        }
    }

    __device__ int adapter_after(int last) const {
        int least = G::ADAPTERS;
#pragma unroll
        for (int i = 0; i < HELD; ++i) least = adapters[i] > last ? min(least, adapters[i]) : least;
        return __reduce_min_sync(WHOLE_WARP, least);
    }

    // Eight neighbouring rows of each panel at one rank, for each thread.
    template <class B>
    __device__ void load_factor(B branch, int adapter, int first, int rank, uint32 target) const {
        const int line = threadIdx.x / 8, part = threadIdx.x % 8;
        const auto* start = branch.b + adapter * B::BY_ADAPTER + job.expert * B::BY_EXPERT +
                            (first + line) * B::BY_RANK;
        const auto row_of = [&](int panel, int offset) {
            const int row = L::weight_row(job.column, panel) + 8 * part + offset;
            const bool exists = first + line < rank && row < (G::MINGLED ? 2 : 1) * G::COLUMNS;
            return exists ? B::row_of(panel % 2, row) : -1;
        };
        target += swizzled(line, part);
        if constexpr (B::IN_RUNS && same_type<typename B::Stored, Number>) {
#pragma unroll
            for (int panel = 0; panel < L::PANELS; ++panel) {
                const int row = row_of(panel, 0);
                const auto* source = row < 0 ? branch.b : start + row;
                copy_async(target + panel * L::PANEL_BYTES, source, row >= 0);
            }
        } else {
            struct alignas(16) Run { typename B::Stored cells[8]; };
#pragma unroll 2
            for (int panel = 0; panel < L::PANELS; ++panel) {
                Run run = {};
                if constexpr (B::IN_RUNS) {
                    if (const int row = row_of(panel, 0); row >= 0)
                        run = *reinterpret_cast<const Run*>(start + row);
                } else {
#pragma unroll
                    for (int i = 0; i < 8; ++i)
                        if (const int row = row_of(panel, i); row >= 0)
                            run.cells[i] = start[row * B::BY_ROW];
                }
                const auto pair = [&](int i) {
                    return pack<Number>(widen(run.cells[2 * i]), widen(run.cells[2 * i + 1]));
                };
                write_shared(target + panel * L::PANEL_BYTES, {pair(0), pair(1), pair(2), pair(3)});
            }
            show_to_async_units();
        }
    }

    __device__ void load_inputs(int adapter, int lane, Stage stage, int piece) const {
        const int warp = threadIdx.x / 32, half = warp % 2;
#pragma unroll
        for (int i = 0; i < HELD; ++i) {
            const int row = 32 * i + threadIdx.x % 32;
            if (i % 2 != warp / 2 || row >= job.height) continue;
            const auto* source = operands.shrunk + int64(job.first_row + row) * G::LANES + lane;
            const uint32 target = stage.rows(piece / 4) + swizzled(row, piece % 4 * 2 + half);
            copy_async(target, source + 8 * half, adapters[i] == adapter);
        }
    }

    // A stage that is not full is the job's last.
    __device__ void run(Stage& stage) const {
        int pieces = 0;
        const auto publish = [&] {
            if (threadIdx.x == 0) L::control().pieces[stage.index] = pieces, stage.full().arrive();
            stage.full().arrive_after_own_copies();
            stage.advance();
        };
        int adapter = adapter_after(-1);
        stage.empty().wait(stage.lap ^ 1);
        for (; adapter < G::ADAPTERS; adapter = adapter_after(adapter)) {
            operands.each_branch([&](auto branch) {
                const int rank = branch.rank(adapter);
#pragma unroll 1
                for (int first = 0; first < rank; first += PIECE_RANKS) {
                    load_inputs(adapter, branch.FIRST_LANE + first, stage, pieces);
                    load_factor(branch, adapter, first, rank, stage.piece(pieces, 0));
                    if (++pieces < L::PIECES) continue;
                    publish();
                    stage.empty().wait(stage.lap ^ 1);
                    pieces = 0;
                }
            });
        }
        publish();
    }
};
