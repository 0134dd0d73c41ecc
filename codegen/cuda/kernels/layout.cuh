// The shared memory of the grouped GEMM: a ring of stages, room for outputs, and their barriers.
#pragma once

#include "codes.cuh"
#include "hopper.cuh"
#include "jobs.cuh"

constexpr int PANEL_ROWS = 64;  // weight rows in one product
constexpr int GRAIN = 16;  // tiles of tokens are a multiple of this high
constexpr int PIECE_RANKS = 16;  // see `Expander`
constexpr int CLAIMS = 16;  // more than the jobs by which one loading warp can lead another

// What a stage holds of a block of weights: a factor for its sum, or what decodes it.
template <class G, bool DECODES = G::DECODES> struct StagedGroup { using Type = float; };
template <class G> struct StagedGroup<G, true> {
    using Type = typename Decoder<typename G::Format, typename G::Number>::Group;
};

template <class G> struct Layout {
    // Each group multiplies two panels: a gate's and an up's, or two neighbours.
    static constexpr int PANELS = 2 * G::GROUPS;
    static constexpr int GROUP_LINES = G::GATED ? 1 : 2;  // a group's outputs in one row
    static constexpr int JOB_COLUMNS = G::GROUPS * GROUP_LINES * LINE;
    static constexpr int LINE_DEPTH = LINE_BYTES / sizeof(typename G::Input);
    static constexpr int STAGE_DEPTH = G::SLICES * LINE_DEPTH;
    static constexpr int STEPS = ceil_div(G::DEPTH, STAGE_DEPTH);

    // A stage has the panels, cut along their depth into boxes. Then it has the rows, cut into
    // slices that are one line deep.
    static constexpr int BOX_BYTES = G::BOX_BYTES, BOXES = G::BOXES;
    static constexpr int PANEL_BYTES = PANEL_ROWS * BOX_BYTES, ROWS_BYTES = G::ROWS * LINE_BYTES;
    static constexpr int WEIGHT_BYTES = BOXES * PANELS * PANEL_BYTES;
    static constexpr int STAGE_BYTES = WEIGHT_BYTES + G::SLICES * ROWS_BYTES;
    static constexpr int RING_BYTES = G::STAGES * STAGE_BYTES;
    static constexpr int PIECE_BYTES = PIECE_RANKS * LINE_BYTES;
    static constexpr int BOX_PIECES = PANEL_BYTES / PIECE_BYTES;
    static constexpr int PIECES = BOXES * BOX_PIECES;

    // Its scales lie apart, so that the ring stays aligned.
    using Group = typename StagedGroup<G>::Type;
    static constexpr int SCALED_SLICES = !G::MULTIPLIES_CODES ? 0
                                         : G::Format::GROUPED ? G::SLICES
                                                              : 1;
    static constexpr int GROUPS_BYTES = PANELS * PANEL_ROWS * G::STAGE_GROUPS * sizeof(Group);
    static constexpr int SCALE_BYTES = GROUPS_BYTES + SCALED_SLICES * G::ROWS * sizeof(float);

    struct Control {
        Job jobs[G::STAGES];  // each travels with its first stage
        uint64 full[G::STAGES], empty[G::STAGES];
        int pieces[G::STAGES];  // in a stage of LoRA
        volatile int claims[CLAIMS];
    };
    static_assert(RING_BYTES + G::STAGING_BYTES + G::STAGES * SCALE_BYTES + sizeof(Control) <=
                  G::SHARED_BYTES);
    static_assert(G::STAGES + 2 <= CLAIMS);

    static __device__ char* memory() {
        extern __shared__ __align__(1024) char bytes[];
        return bytes;
    }
    static __device__ char* staging() { return memory() + RING_BYTES; }
    static __device__ char* scales(int stage) {
        return staging() + G::STAGING_BYTES + stage * SCALE_BYTES;
    }
    static __device__ Control& control() { return *reinterpret_cast<Control*>(scales(G::STAGES)); }

    static __device__ constexpr int panel_offset(int box, int panel) {
        return (box * PANELS + panel) * PANEL_BYTES;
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
        __device__ uint32 panel(int box, int number) const {
            return shared_address(memory()) + index * STAGE_BYTES + panel_offset(box, number);
        }
        __device__ uint32 piece(int piece, int number) const {
            return panel(piece / BOX_PIECES, number) + piece % BOX_PIECES * PIECE_BYTES;
        }
        __device__ uint32 rows(int slice) const { return panel(BOXES, 0) + slice * ROWS_BYTES; }
        __device__ Group* groups() const { return reinterpret_cast<Group*>(scales(index)); }
        __device__ float* row_scales(int slice) const {
            return reinterpret_cast<float*>(scales(index) + GROUPS_BYTES) + slice * G::ROWS;
        }
        __device__ void advance() {
            if (++index == G::STAGES) index = 0, lap ^= 1;
        }
    };
};
