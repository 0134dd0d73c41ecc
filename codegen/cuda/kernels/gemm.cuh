// The grouped GEMM of Hopper. Blocks stay resident and take one job after another.
//
// Weights are the left operand of each product and tokens the right, whose height the instruction
// can vary in small steps. So an expert's rows are cut into equal tiles, with hardly any padding.
#pragma once

#include "loading.cuh"
#include "multiplying.cuh"
#include "storing.cuh"

// A group of warps that multiplies its two panels by the rows of each job.
template <class G> struct Multiplier {
    using L = Layout<G>;
    using F = typename G::Format;
    using Stage = typename L::Stage;

    const G& operands;  // biases, routing weights and the activation's scalars
    int group;
    Stage stage;
    Job job;
    float sums[2][G::ROWS / 2];          // see `multiplying.cuh`
    float biases[2][2], factors[2][2];  // of its weight rows

    __device__ Multiplier(const G& operands, int group) : operands(operands), group(group) {}

    __device__ void release_stage() {
        if (threadIdx.x % 32 == 0) stage.empty().arrive();
        stage.advance();
    }

    template <int HEIGHT> __device__ __forceinline__ void pin_sums() {
#pragma unroll
        for (int i = 0; i < HEIGHT / 2; ++i) pin(sums[0][i]), pin(sums[1][i]);
    }

    template <int HEIGHT> __device__ __forceinline__ void multiply() {
        constexpr bool IN_BLOCKS = G::MULTIPLIES_CODES && F::GROUPED;
        constexpr bool ENDS_WITH_SCALES = G::MULTIPLIES_CODES && !F::GROUPED;
#pragma unroll
        for (int i = 0; i < HEIGHT / 2 * IN_BLOCKS; ++i) sums[0][i] = sums[1][i] = 0;
#pragma unroll 1
        for (int step = 0; step < L::STEPS; ++step) {
            stage.full().wait(stage.lap);
            const StageProducts<G, HEIGHT> products = {stage, group, step == 0};
            if constexpr (G::DECODES) products.decoded(sums);
            else if constexpr (IN_BLOCKS) products.in_blocks(sums);
            else products.as_stored(sums);
            if (!ENDS_WITH_SCALES || step + 1 < L::STEPS) release_stage();
        }
        pin_sums<HEIGHT>();
        if constexpr (ENDS_WITH_SCALES) {
            StageProducts<G, HEIGHT>{stage}.scale(sums, factors);
            release_stage();
        } else {
#pragma unroll
            for (int i = 0; i < HEIGHT * G::SCALES_SUMS; ++i)
                sums[i % 2][i / 2] = __fmul_rn(sums[i % 2][i / 2], factors[i % 2][i / 4 % 2]);
        }
        if constexpr (G::LANES > 0) expand<HEIGHT>();
    }

    // The stages that `Expander` fills.
    template <int HEIGHT> __device__ __forceinline__ void expand() {
#pragma unroll 1
        for (int pieces = L::PIECES; pieces == L::PIECES; release_stage()) {
            stage.full().wait(stage.lap);
            pieces = uniform(L::control().pieces[stage.index]);
#pragma unroll 1
            for (int piece = 0; piece < pieces; ++piece) {
                const Operand panels(stage.piece(piece, 2 * group)), rows(stage.rows(piece / 4));
                pin_sums<HEIGHT>();
                begin_products();
#pragma unroll
                for (int panel = 0; panel < 2; ++panel)
                    G::template multiply<true>(Height<HEIGHT>(), sums[panel],
                                               panels.at(panel * L::PANEL_BYTES),
                                               rows.at(piece % 4 * 32), true);
                await_products<0>();
            }
        }
        pin_sums<HEIGHT>();
    }

    // With the lowest instruction, from LOW to HIGH, that covers the job.
    template <int LOW, int HIGH> __device__ __forceinline__ void multiply_within() {
        constexpr int MIDDLE = (LOW + HIGH) / 2 / GRAIN * GRAIN;
        if constexpr (LOW == HIGH) multiply<LOW>();
        else if (job.height <= MIDDLE) multiply_within<LOW, MIDDLE>();
        else multiply_within<MIDDLE + GRAIN, HIGH>();
    }

    __device__ __forceinline__ void load_row_constants() {
#pragma unroll
        for (int each = 0; each < 4; ++each) {
            const int panel = each / 2, h = each % 2;
            const int row = L::weight_row(job.column, 2 * group + panel) + own_row() + 8 * h;
            const bool exists = row < (G::MINGLED ? 2 : 1) * G::COLUMNS;
            biases[panel][h] = exists ? operands.bias(panel, job.expert, row) : 0;
            if constexpr (G::SCALES_SUMS) {
                const Scales<F> scales = {operands.format(panel), job.expert};
                factors[panel][h] = exists ? scales.of_sum(operands.stack_row(panel, row)) : 0;
                if constexpr (G::DECODES)
                    factors[panel][h] *= Decoder<F, typename G::Number>::SUM_FACTOR;
            }
        }
    }

    // The thread's output in this line, with j, h and i as for `sums`.
    __device__ __forceinline__ float output(int line, int j, int h, int i) const {
        const int lane = threadIdx.x % 32, row = 8 * j + 2 * (lane % 4) + i;
        const float factor = row < job.height ? operands.weight(job.first_row + row) : 1;
        const auto product = [&](int panel, int half) {
            float sum = sums[panel][4 * j + 2 * half + i];
            if (G::WEIGHS_INPUT) sum = __fmul_rn(sum, factor);
            return G::BIASED ? sum + biases[panel][half] : sum;
        };
        float gate = product(G::GATED ? 0 : line, h), up = G::GATED ? product(1, h) : gate;
        if constexpr (G::MINGLED) {
            // The rows of panel h alternate gate and up. Column c takes rows 2 c and 2 c + 1.
            const float low = product(h, 0), high = product(h, 1);
            const bool holds_up = lane & 4, wants_high = lane & 16;
            const int source = lane % 16 / 4 * 8 + lane % 4 + 4 * wants_high;
            const float first = __shfl_sync(WHOLE_WARP, holds_up ? high : low, source);
            const float second = __shfl_sync(WHOLE_WARP, holds_up ? low : high, source ^ 4);
            gate = wants_high ? second : first, up = wants_high ? first : second;
        }
        const float activated = operands.activate(gate, up);
        return G::WEIGHS_ACTIVATION ? activated * factor : activated;
    }

    __device__ __forceinline__ Matrices outputs(int line, int row) const {
        Matrices four;
#pragma unroll
        for (int each = 0; each < 4; ++each) {
            const int j = row / 8 + each / 2, h = each % 2;
            const float low = output(line, j, h, 0), high = output(line, j, h, 1);
            four.pairs[each] = pack<typename G::Number>(low, high);
        }
        return four;
    }

    template <class Sink> __device__ __forceinline__ void run(Sink sink) {
        while (true) {
            stage.full().wait(stage.lap);
            job = L::control().jobs[stage.index];
            if ((job.height = uniform(job.height)) < 0) break;
            load_row_constants();
            multiply_within<GRAIN, G::ROWS>();
            sink.store(job, group, [&](int line, int row) { return outputs(line, row); });
        }
        sink.drain();
    }
};

template <class G, class Sink>
__device__ void grouped_gemm(const G& operands, const Loader<G>& loader, Sink sink) {
    using L = Layout<G>;
    if (threadIdx.x < G::STAGES) {
        const typename L::Stage stage = {int(threadIdx.x)};
        stage.full().init(1 + GROUP_THREADS);
        stage.empty().init(4 * G::GROUPS);
    }
    if (threadIdx.x < CLAIMS) L::control().claims[threadIdx.x] = 0;
    __syncthreads();

    // Three groups start with 168 registers for each thread, which is too few for tall tiles.
    constexpr bool REBALANCES =
        G::GROUPS == 2 && G::ROWS > (G::DECODES || G::Format::GROUPED ? 64 : 96);
    if (const int group = uniform(threadIdx.x / GROUP_THREADS); group == 0) {
        if constexpr (REBALANCES) give_registers<56>();
        loader.run(operands);
    } else {
        if constexpr (REBALANCES) take_registers<224>();
        Multiplier<G>(operands, group - 1).run(sink);
    }
}
