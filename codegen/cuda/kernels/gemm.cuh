// The grouped GEMM of Hopper. Blocks stay resident and take one job after another.
//
// Weights are the left operand of each product and tokens the right, whose height the instruction
// can vary in small steps. So an expert's rows are cut into equal tiles, with hardly any padding.
#pragma once

#include "loading.cuh"
#include "storing.cuh"

template <int> struct Height {};  // selects a product instruction

// A group of warps that multiplies its two panels by the rows of each job.
template <class G> struct Multiplier {
    using L = Layout<G>;
    using Stage = typename L::Stage;

    const G& operands;  // biases, routing weights and the activation's scalars
    int group;
    Stage stage;
    Job job;
    // sums[panel][4 j + 2 h + i] is for weight row 16 warp + 8 h + lane / 4,
    // and for token 8 j + 2 (lane % 4) + i.
    float sums[2][G::ROWS / 2], biases[2][2];

    __device__ Multiplier(const G& operands, int group) : operands(operands), group(group) {}

    template <int HEIGHT> __device__ __forceinline__ void multiply() {
        constexpr int WEIGHT_STEP = G::TRANSPOSED ? 16 * LINE_BYTES : 32;  // for 16 of depth
#pragma unroll 1
        for (int step = 0; step < L::STEPS; ++step, stage.advance()) {
            stage.full().wait(stage.lap);
            const Operand panels(stage.panel(0, 2 * group)), rows(stage.rows(0));
            begin_products();
#pragma unroll
            for (int each = 0; each < 8 * G::SLICES; ++each) {
                const int panel = each % 2, k = each / 2 % 4, slice = each / 8 * L::SLICE_BYTES;
                G::template multiply<G::TRANSPOSED>(
                    Height<HEIGHT>(), sums[panel],
                    panels.at(slice + panel * PANEL_BYTES + k * WEIGHT_STEP),
                    rows.at(slice + k * 32), step > 0 || each > 1);
            }
            await_products();  // meanwhile the other group keeps the tensor cores busy
            if (threadIdx.x % 32 == 0) stage.empty().arrive();
        }
        if constexpr (G::LANES > 0) expand<HEIGHT>();
#pragma unroll
        for (int i = 0; i < HEIGHT / 2; ++i) pin(sums[0][i]), pin(sums[1][i]);
    }

    // The stages that `Expander` fills.
    template <int HEIGHT> __device__ __forceinline__ void expand() {
#pragma unroll 1
        for (int pieces = L::PIECES; pieces == L::PIECES; stage.advance()) {
            stage.full().wait(stage.lap);
            pieces = uniform(L::control().pieces[stage.index]);
#pragma unroll 1
            for (int piece = 0; piece < pieces; ++piece) {
                const int slice = piece / 4, lines = piece % 4 * PIECE_RANKS * LINE_BYTES;
                const Operand panels(stage.panel(slice, 2 * group)), rows(stage.rows(slice));
                begin_products();
#pragma unroll
                for (int panel = 0; panel < 2; ++panel)
                    G::template multiply<true>(Height<HEIGHT>(), sums[panel],
                                               panels.at(panel * PANEL_BYTES + lines),
                                               rows.at(piece % 4 * 32), true);
                await_products();
            }
            if (threadIdx.x % 32 == 0) stage.empty().arrive();
        }
    }

    // With the lowest instruction, from LOW to HIGH, that covers the job.
    template <int LOW, int HIGH> __device__ __forceinline__ void multiply_within() {
        constexpr int MIDDLE = (LOW + HIGH) / 2 / GRAIN * GRAIN;
        if constexpr (LOW == HIGH) multiply<LOW>();
        else if (job.height <= MIDDLE) multiply_within<LOW, MIDDLE>();
        else multiply_within<MIDDLE + GRAIN, HIGH>();
    }

    __device__ __forceinline__ void load_biases() {
        const int own = threadIdx.x / 32 % 4 * 16 + threadIdx.x % 32 / 4;
#pragma unroll
        for (int each = 0; each < 4; ++each) {
            const int panel = each / 2, h = each % 2;
            const int row = L::weight_row(job.column, 2 * group + panel) + own + 8 * h;
            const bool exists = row < (G::MINGLED ? 2 : 1) * G::COLUMNS;
            biases[panel][h] = exists ? operands.bias(panel, job.expert, row) : 0;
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
            if (G::BIASED) load_biases();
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
    constexpr bool REBALANCES = G::GROUPS == 2 && G::ROWS > 96;
    if (const int group = uniform(threadIdx.x / GROUP_THREADS); group == 0) {
        if constexpr (REBALANCES) give_registers<56>();
        loader.run(operands);
    } else {
        if constexpr (REBALANCES) take_registers<224>();
        Multiplier<G>(operands, group - 1).run(sink);
    }
}
