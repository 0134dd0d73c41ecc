// The group of warps that takes a grouped GEMM's jobs and fills its stages.
#pragma once

#include "expanding.cuh"
#include "scaling.cuh"

template <class G> struct Loader {
    using L = Layout<G>;
    using Stage = typename L::Stage;

    const TensorMap *even_panels, *odd_panels;
    const typename G::Input* inputs;
    const int* order;  // null where the inputs are already sorted by expert
    JobTable* table;

    static constexpr int COLUMN_BLOCKS = ceil_div(G::COLUMNS, L::JOB_COLUMNS);
    static constexpr int BAND = 12;
    static constexpr int PASSES = G::ROWS / 16;  // eight threads copy each line

    // Jobs go through a band of an expert's tiles column by column, so both operands stay in L2.
    static __device__ Job find_job(const Entry& entry, int number) {
        const uint32 tiles = ceil_div(entry.rows, G::ROWS), grains = ceil_div(entry.rows, GRAIN);
        const uint32 band = entry.tile / BAND * BAND, band_tiles = min(BAND, tiles - band);
        const uint32 within = (entry.tile - band) * COLUMN_BLOCKS + number % COLUMN_BLOCKS;
        const int tile = band + within % band_tiles, column = within / band_tiles * L::JOB_COLUMNS;
        const int least = grains / tiles, taller = grains % tiles;
        const int start = (tile * least + min(tile, taller)) * GRAIN;
        const int height = min((least + (tile < taller)) * GRAIN, entry.rows - start);
        return {entry.expert, entry.first_row + start, height, column};
    }

    __device__ void load_weights(const Job& job, Stage stage, int step) const {
        if (G::Format::GROUPED) stage.full().expect(L::WEIGHT_BYTES);  // it arrives with the scales
        else stage.full().arrive_expecting(L::WEIGHT_BYTES);
#pragma unroll
        for (int each = 0; each < L::PANELS * L::BOXES; ++each) {  // in the order of memory
            const int panel = G::TRANSPOSED ? each % L::PANELS : each / L::BOXES;
            const int box = G::TRANSPOSED ? each / L::PANELS : each % L::BOXES;
            const int row = L::weight_row(job.column, panel);
            const int k = (step * L::BOXES + box) * (L::BOX_BYTES / 2);  // maps count 16-bit units
            const TensorMap* map = panel % 2 ? odd_panels : even_panels;
            const Box source = {map, G::TRANSPOSED ? row : k, G::TRANSPOSED ? k : row, job.expert};
            source.load<G::READ_ONCE>(stage.panel(box, panel), stage.full());
        }
    }

    // Rows past the tile's height keep what they held, and their products are never stored.
    __device__ void load_rows(const int (&slots)[PASSES], Stage stage, int step) const {
        const int part = threadIdx.x % 8;
#pragma unroll
        for (int slice = 0; slice < G::SLICES; ++slice) {
            const int k = (step * G::SLICES + slice) * L::LINE_DEPTH + L::LINE_DEPTH / 8 * part;
            const bool exists = G::DEPTH % L::STAGE_DEPTH == 0 || k < G::DEPTH;
            const uint32 target = stage.rows(slice) + swizzled(threadIdx.x / 8, part);
#pragma unroll
            for (int pass = 0; pass < PASSES; ++pass) {
                const uint64 row = uint32(slots[pass]) / G::SLOTS_PER_ROW;
                const auto* source = inputs + (exists ? k : 0) + row * G::DEPTH;
                if (slots[pass] >= 0) copy_async(target + pass * 16 * LINE_BYTES, source, exists);
            }
        }
        stage.full().arrive_after_own_copies();
    }

    // One thread has claimed the job after `number`. Numbers only rise, so a stale one shows.
    static __device__ int share_claim(int claimed, int number, int turn) {
        volatile int& posted = L::control().claims[turn % CLAIMS];
        if (threadIdx.x == 0) posted = claimed;
        __syncwarp();
        while (posted <= number) {}
        return uniform(posted);
    }

    __device__ void run(const G& operands) const {
        const bool leads = uniform(threadIdx.x) == 0;
        if (leads && elected()) prefetch_map(even_panels), prefetch_map(odd_panels);
        await_earlier_kernel();
        start_next_kernel();

        // The next job is claimed late, which balances the blocks, but in time to hide the delay.
        constexpr int LEAD = G::SLICES == 1 ? 2 : 1;
        constexpr int CLAIM_STEP = L::STEPS > 2 * LEAD ? L::STEPS - 2 * LEAD - 1 : 0;
        constexpr int LOOKUP_STEP = L::STEPS > LEAD ? L::STEPS - LEAD : 0;
        const int jobs = table->tiles * COLUMN_BLOCKS;
        int number = blockIdx.x;
        Entry entry;
        if (number < jobs) entry = table->entry(number / COLUMN_BLOCKS);
        Stage stage;
        for (int turn = 0, claim = 0; number < jobs; ++turn) {
            const Job job = find_job(entry, number);
            const Expander<G> expander(operands, job);
            const auto locate = [&](int row) {
                const int sorted = job.first_row + row;
                return row >= job.height ? -1 : G::GATHERS ? order[sorted] : sorted;
            };
            int slots[PASSES];
#pragma unroll
            for (int pass = 0; pass < PASSES; ++pass)
                slots[pass] = locate(16 * pass + threadIdx.x / 8);
            const RowScaleLoader<G> row_scales(locate);
#pragma unroll 1
            for (int step = 0; step < L::STEPS; ++step, stage.advance()) {
                const GroupLoader<G> groups(operands, job, step);
                stage.empty().wait(stage.lap ^ 1);
                if (leads && elected()) {
                    if (step == 0) L::control().jobs[stage.index] = job;
                    load_weights(job, stage, step);
                }
                row_scales.load(operands, stage, step);
                load_rows(slots, stage, step);
                groups.store(stage);
                if (step == CLAIM_STEP && threadIdx.x == 0) claim = atomicAdd(&table->claimed, 1);
                if (step == LOOKUP_STEP) {
                    number = share_claim(gridDim.x + claim, number, turn);
                    if (number < jobs) entry = table->entry(number / COLUMN_BLOCKS);
                }
            }
            expander.run(stage);
        }
        stage.empty().wait(stage.lap ^ 1);
        if (threadIdx.x == 0) L::control().jobs[stage.index].height = -1, stage.full().arrive();
        stage.full().arrive();
    }
};
