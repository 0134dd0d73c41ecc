// The shared memory of the grouped GEMM: a ring of stages, room for outputs, and their barriers.
#pragma once

#include "hopper.cuh"
#include "jobs.cuh"

constexpr int PANEL_ROWS = 64;  // weight rows in one product
constexpr int PANEL_BYTES = PANEL_ROWS * LINE_BYTES;
constexpr int GRAIN = 16;  // tiles of tokens are a multiple of this high
constexpr int PIECE_RANKS = 16;  // see `Expander`
constexpr int CLAIMS = 16;  // more than the jobs by which one loading warp can lead another

template <class G> struct Layout {
    // Each group multiplies two panels: a gate's and an up's, or two neighbours.
    static constexpr int PANELS = 2 * G::GROUPS;
    static constexpr int GROUP_LINES = G::GATED ? 1 : 2;  // a group's outputs in one row
    static constexpr int JOB_COLUMNS = G::GROUPS * GROUP_LINES * LINE;
    static constexpr int STEPS = ceil_div(G::DEPTH, G::SLICES * LINE);

    // A stage is a few slices, each one line deep: the panels, then the rows.
    static constexpr int SLICE_BYTES = PANELS * PANEL_BYTES + G::ROWS * LINE_BYTES;
    static constexpr int PIECES = G::SLICES * LINE / PIECE_RANKS;
    static constexpr int RING_BYTES = G::STAGES * G::SLICES * SLICE_BYTES;

    struct Control {
        Job jobs[G::STAGES];  // each travels with its first stage
        uint64 full[G::STAGES], empty[G::STAGES];
        int pieces[G::STAGES];  // in a stage of LoRA
        volatile int claims[CLAIMS];
    };
    static_assert(RING_BYTES + G::STAGING_BYTES + sizeof(Control) <= G::SHARED_BYTES);
    static_assert(G::STAGES + 2 <= CLAIMS);

    static __device__ char* memory() {
        extern __shared__ __align__(1024) char bytes[];
        return bytes;
    }
    static __device__ char* staging() { return memory() + RING_BYTES; }
    static __device__ Control& control() {
        return *reinterpret_cast<Control*>(staging() + G::STAGING_BYTES);
    }

    // A panel's first row, in its own tensor map.
    static __device__ int weight_row(int column, int panel) {
        if (G::GATED && !G::MINGLED) return column + panel / 2 * PANEL_ROWS;
        return (G::MINGLED ? 2 : 1) * column + panel * PANEL_ROWS;
    }

    struct Stage {
        int index = 0;
        uint32 lap = 0;

        __device__ Barrier full() const { return {shared_address(control().full + index)}; }
        __device__ Barrier empty() const { return {shared_address(control().empty + index)}; }
        __device__ uint32 panel(int slice, int number) const {
            const int offset = (index * G::SLICES + slice) * SLICE_BYTES + number * PANEL_BYTES;
            return shared_address(memory()) + offset;
        }
        __device__ uint32 rows(int slice) const { return panel(slice, PANELS); }
        __device__ void advance() {
            if (++index == G::STAGES) index = 0, lap ^= 1;
        }
    };
};
