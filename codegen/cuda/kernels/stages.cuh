// The stages of the slot kernel. Each is cut into jobs of a few columns, which the blocks take in
// rounds. For a round, `start` loads the first weights, `multiply` sums, and `finish` stores.
#pragma once

#include "grid.cuh"
#include "product.cuh"

// Stands for a shared expert, a router's projection or a token gate that the layer does not have.
struct Absent {};
template <class Part> constexpr bool present = !same_type<Part, Absent>;

// The rows of a stack from `row` on. A negative expert has none.
template <class Shape>
__device__ inline Factors<Shape> factors_of(
    const Stack<typename Shape::Weight>& stack, const typename Shape::Input* input, int expert,
    int row, const typename Shape::Format& format = {}, int first_row = 0
) {
    const int rows = expert < 0 ? 0 : Shape::rows - row;
    return {
        stack.at(expert, row), stack.row_stride, stack.depth_stride, rows, input, format, expert,
        first_row + row
    };
}

enum class Weighing { input, activation, output };

// A block's job in one round of a stage, which multiplies each of ITEMS vectors by a matrix.
template <class Shape, int ITEMS, int BLOCKS> struct Job {
    static constexpr int PER_ITEM = ceil_div(Shape::rows, Shape::height);
    static constexpr int ROUNDS = ceil_div(ITEMS * PER_ITEM, BLOCKS);
    bool exists;
    int item, row;

    __device__ explicit Job(int round) {
        const uint32 number = round * BLOCKS + blockIdx.x;
        exists = number < ITEMS * PER_ITEM;
        item = exists ? number / PER_ITEM : 0;
        row = number % PER_ITEM * Shape::height;
    }
};

// logits[token] = the router's weight applied to the token, in fp32.
template <class Projection, class Batch> struct LogitsStage {
    using Shape = typename Projection::Shape;
    using Job = ::Job<Shape, Batch::size, Batch::blocks>;
    const Projection& projection;
    Batch batch;
    Product<Shape> product;

    __device__ auto factors(int round) const {
        return [this, job = Job(round)](int) {
            const auto input = projection.x + (batch.first + job.item) * Shape::depth;
            return factors_of<Shape>(
                projection.weight, input, job.exists ? batch.expert(job.item) : -1, job.row
            );
        };
    }

    __device__ void prefetch(int round) const { product.prefetch(factors(round)); }
    __device__ void start(int round) { product.start(factors(round)); }
    __device__ void multiply(int round) { product.multiply(factors(round)); }

    __device__ void finish(int round) const {
        const Job job(round);
        const int own = threadIdx.x, expert = job.row + own;
        if (job.exists && job.item < batch.tokens && own < Shape::height && expert < Shape::rows)
            projection.logits[(batch.first + job.item) * Shape::rows + expert] =
                product.result(0, own);
    }
};

// mid[slot] = activation(the slot's expert applied to its token).
template <class Experts, class Chosen, class Batch> struct UpStage {
    using Shape = typename Experts::Up;
    using Job = ::Job<Shape, Batch::size * Experts::top_k, Batch::blocks>;
    const Experts& experts;
    const Chosen& chosen;
    Batch batch;
    Product<Shape> product;

    __device__ auto factors(int round) const {
        const Job job(round);
        const int slot = chosen.slot(job.item), expert = job.exists ? chosen.expert(slot) : -1;
        const auto input = experts.x + (batch.first + slot / Experts::top_k) * Shape::depth;
        return [this, job, expert, input](int matrix) {
            const auto gate = experts.gate, up = experts.up;
            const auto gate_format = experts.gate_format, up_format = experts.up_format;
            const bool is_gate = matrix + 1 < Shape::matrices;
            return factors_of<Shape>(
                is_gate ? gate : up, input, expert, job.row, is_gate ? gate_format : up_format,
                is_gate ? 0 : Experts::first_up_row
            );
        };
    }

    __device__ void prefetch(int round) const { product.prefetch(factors(round)); }
    __device__ void start(int round) { product.start(factors(round)); }
    __device__ void multiply(int round) { product.multiply(factors(round)); }

    __device__ void finish(int round) const {
        constexpr int PAIR = Experts::interleaved ? 2 : 1;
        const Job job(round);
        const int slot = chosen.slot(job.item), expert = chosen.expert(slot);
        const int own = threadIdx.x * PAIR, row = job.row + own;
        if (!job.exists || expert < 0 || own >= Shape::height || row >= Shape::rows) return;
        const float scale = Experts::weighing == Weighing::input ? chosen.weight(slot) : 1.0f;
        const float gate = scale * product.result(0, own) + experts.gate_bias.bias(expert, row);
        const float up = scale * product.result(Shape::matrices - 1, own + PAIR - 1) +
                         experts.up_bias.bias(expert, row + PAIR - 1);
        float value = Experts::activation(gate, up, experts.scalars);
        if (Experts::weighing == Weighing::activation) value *= chosen.weight(slot);
        const int64 start = (batch.first * Experts::top_k + slot) * (Shape::rows / PAIR);
        experts.mid[start + row / PAIR] = narrow<typename Shape::Input>(value);
    }
};

// Some columns of the down projection of all a batch's slots, and each token's weighted sum.
template <class Experts, class Chosen> struct SlotSums {
    using Shape = typename Experts::Down;
    const Experts& experts;
    const Chosen& chosen;
    Product<Shape> product;

    template <class Job> __device__ auto factors(int64 first_token, Job job) const {
        return [this, first_token, job](int turn) {
            const int slot = chosen.slot(turn), expert = job.exists ? chosen.expert(slot) : -1;
            const auto input = experts.mid + (first_token * Experts::top_k + slot) * Shape::depth;
            return factors_of<Shape>(experts.down, input, expert, job.row, experts.down_format);
        };
    }

    // Of column `own` of the job, which is `column` of the result.
    __device__ float result(int token, int own, int column) const {
        float sum = 0;
#pragma unroll 16
        for (int choice = 0; choice < Experts::top_k; ++choice) {
            const int slot = token * Experts::top_k + choice, expert = chosen.expert(slot);
            const float bias = experts.down_bias.bias(max(expert, 0), column);
            const float weight = Experts::weighing == Weighing::output ? chosen.weight(slot) : 1.0f;
            const float part = product.result(chosen.turn(slot), own) + bias;
            sum = expert < 0 ? sum : fmaf(weight, part, sum);
        }
        return sum;
    }
};

// out[token] = epilogue(the sum over the token's slots, the shared expert's output, ...).
//
// It may begin once the first READY turns have their `mid`, and waits at `barrier` for the others.
template <class Routed, class Chosen, class Shared, class Epilogue, class Batch, int READY>
struct DownStage {
    using Shape = typename Routed::Down;
    using GateShape = typename Epilogue::GateShape;
    using Job = ::Job<Shape, 1, Batch::blocks>;
    SlotSums<Routed, Chosen> routed;
    const Shared& shared;
    const Epilogue& epilogue;
    Batch batch;
    GridBarrier& barrier;
    typename Epilogue::Addends addends;

    static_assert(Batch::size * Shape::height <= 32 * Shape::warps);

    // The element of the result that a thread finishes.
    struct Cell {
        int token, own, column;
        bool exists;
    };

    __device__ Cell cell(Job job) const {
        const int token = threadIdx.x / Shape::height, own = threadIdx.x % Shape::height;
        return {
            token, own, job.row + own,
            job.exists && token < batch.tokens && job.row + own < Shape::rows
        };
    }

    __device__ void prefetch(int round) const {
        routed.product.prefetch(routed.factors(batch.first, Job(round)));
    }

    __device__ void start(int round) {
        routed.product.start(routed.factors(batch.first, Job(round)));
    }

    __device__ void multiply(int round) {
        const Job job(round);
        if (const Cell own = cell(job); own.exists)
            addends = epilogue.load_addends(batch.first + own.token, own.column);
        routed.product.multiply(routed.factors(batch.first, job), [&](int tasks) {
            if (round == 0 && tasks == Product<Shape>::round_of(READY)) barrier.wait();
        });
        if constexpr (present<Shared>) {
            SlotSums<Shared, Batch> sums{shared, batch};
            sums.product.start(sums.factors(batch.first, job));
            sums.product.multiply(sums.factors(batch.first, job));
        }
        if constexpr (present<GateShape>) {
            const auto factors = [&](int token) {
                const auto input = epilogue.x + (batch.first + token) * GateShape::depth;
                return factors_of<GateShape>(epilogue.gate, input, batch.expert(token), 0);
            };
            Product<GateShape> gate;
            gate.start(factors);
            gate.multiply(factors);
        }
    }

    __device__ void finish(int round) const {
        const auto [token, own, column, exists] = cell(Job(round));
        if (!exists) return;
        float shared_sum = 0, gate = 0;
        if constexpr (present<Shared>)
            shared_sum = SlotSums<Shared, Batch>{shared, batch}.result(token, own, column);
        if constexpr (present<GateShape>) gate = Product<GateShape>::result(token, 0);
        const float value =
            Epilogue::formula(routed.result(token, own, column), shared_sum, gate, addends);
        epilogue.out[(batch.first + token) * Shape::rows + column] =
            narrow<typename Epilogue::Out>(value);
    }
};
