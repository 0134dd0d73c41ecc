// A block's matrix-vector products.
#pragma once

#include "coded.cuh"

// Some rows of a weight matrix, and the vector that they multiply.
template <class Shape> struct Factors {
    const typename Shape::Weight* weights;
    int64 row_stride, depth_stride;
    int rows;  // those past Shape::height are not read; 0 leaves the product out
    const typename Shape::Input* input;
    typename Shape::Format format;
    int expert, first_row;  // in the stack, where they find their scales
};

// Multiplies `Shape::height` rows of each of `Shape::matrices` matrices by their inputs.
//
// The rows are cut into strips, and each strip's sum into `Shape::splits` tasks, which are dealt to
// the warps. In each step of a task a lane holds `Shape::unroll` patches of weights, each of them
// ROWS high and one vector deep. `Shape::lanes` lanes lie along the depth, the others across it.
// A warp always has its next step's loads in flight, and waits for no other warp.
//
// The methods take a function from the number of a matrix to its `Factors`.
template <class Shape> class Product {
    using Weight = typename Shape::Weight;
    using F = typename Shape::Format;
    static constexpr bool CODED = F::CODE != Code::none;
    static constexpr int STORED = 16 / sizeof(Weight), VECTOR = STORED * F::PER_BYTE;
    static constexpr int ROWS = Shape::patch_rows;
    static constexpr int ALONG = Shape::lanes, ACROSS = 32 / ALONG, UNROLL = Shape::unroll;
    static constexpr int STRIP = ROWS * ACROSS, STRIPS = (Shape::height + STRIP - 1) / STRIP;
    static constexpr int PER_MATRIX = STRIPS * Shape::splits, TASKS = Shape::matrices * PER_MATRIX;
    static constexpr int ROUNDS = (TASKS + Shape::warps - 1) / Shape::warps;
    static constexpr int REACH = ALONG * VECTOR, STRIDE = REACH * Shape::splits * UNROLL;
    static constexpr int STEPS = (Shape::depth + STRIDE - 1) / STRIDE;
    using Weights = Vector<Weight, STORED>;
    using Inputs = Vector<typename Shape::Input, VECTOR>;
    using Partials = float[Shape::matrices][Shape::splits][Shape::height];

    // Where a lane works in one task. Neighbouring lanes read neighbouring memory.
    struct Place {
        int matrix, split, row, along;

        __device__ explicit Place(uint32 task) {
            const uint32 lane = threadIdx.x % 32, strip = task / Shape::splits % STRIPS;
            matrix = min(int(task / PER_MATRIX), Shape::matrices - 1);
            split = task % Shape::splits;
            row = strip * STRIP + (Shape::transposed ? lane % ACROSS : lane / ALONG) * ROWS;
            along = Shape::transposed ? lane / ACROSS : lane % ALONG;
        }

        __device__ int depth(int step, int patch) const {
            return step * STRIDE + (patch * Shape::splits + split) * REACH + along * VECTOR;
        }
    };

    Weights held[UNROLL][ROWS];  // transposed, each vector holds all the rows at one depth
    Groups<F> groups[UNROLL][ROWS];

    static __device__ Partials& partials() {
        __shared__ Partials sums;
        return sums;
    }

    static __device__ int depth_left(int depth) {
        return Shape::depth % STRIDE ? Shape::depth - depth : VECTOR;
    }

    // One of a step's vectors. `count` of the numbers at `data` exist, which may be 0 or less.
    struct Piece {
        int patch, index;
        const Weight* data;
        int64 stride;
        int count, row, depth;
    };

    template <class Matrices, class Visit>
    static __device__ void each_vector(Matrices matrices, int task, int step, Visit visit) {
        const Place place(task);
        const Factors<Shape> matrix = matrices(place.matrix);
        const int64 between = Shape::transposed ? matrix.depth_stride : matrix.row_stride;
        const int64 within = Shape::transposed ? matrix.row_stride : matrix.depth_stride;
        const int rows = task < TASKS ? min(matrix.rows, Shape::height) - place.row : 0;
#pragma unroll
        for (int patch = 0; patch < UNROLL; ++patch) {
            const int depth = place.depth(step, patch), left = depth_left(depth);
            const Weight* corner = matrix.weights + place.row * matrix.row_stride +
                                   depth / F::PER_BYTE * matrix.depth_stride;
#pragma unroll
            for (int index = 0; index < ROWS; ++index) {
                const int count =
                    Shape::transposed ? (index < left ? rows : 0) : (index < rows ? left : 0);
                const int row = matrix.first_row + place.row + index;
                visit(
                    matrix, Piece{patch, index, corner + index * between, within, count, row, depth}
                );
            }
        }
    }

    template <class Matrices> __device__ void load(Matrices matrices, int task, int step) {
        const auto fill = [&](const Factors<Shape>& matrix, Piece piece) {
            Weights& vector = held[piece.patch][piece.index] = {};
            if constexpr (!Shape::whole_vectors)
                vector = Weights::gather(piece.data, piece.stride, piece.count);
            else if (piece.count > 0)
                load_once(vector.words, piece.data);
            if constexpr (F::GROUPED)
                groups[piece.patch][piece.index].load(
                    {matrix.format, matrix.expert}, piece.row, piece.depth, piece.count > 0
                );
        };
        each_vector(matrices, task, step, fill);
    }

    __device__ float weight(int patch, int row, int k) const {
        return Shape::transposed ? held[patch][k][row] : held[patch][row][k];
    }

    __device__ void accumulate(float (&sums)[ROWS], Factors<Shape> matrix, Place place, int step) {
        Inputs inputs[UNROLL] = {};
#pragma unroll
        for (int patch = 0; patch < UNROLL; ++patch) {
            const int depth = place.depth(step, patch);
            const int left = matrix.rows > 0 ? depth_left(depth) : 0;
            if constexpr (Shape::depth % VECTOR != 0)
                inputs[patch] = Inputs::gather(matrix.input + depth, 1, left);
            else if (left > 0)
                inputs[patch] = *reinterpret_cast<const Inputs*>(matrix.input + depth);
        }
#pragma unroll
        for (int patch = 0; patch < UNROLL; ++patch)
#pragma unroll
            for (int k = 0; k < VECTOR; ++k)
#pragma unroll
                for (int row = 0; row < ROWS; ++row)
                    sums[row] = fmaf(weight(patch, row, k), inputs[patch][k], sums[row]);
    }

    __device__ void
    accumulate(CodedSums<Shape>& sums, Factors<Shape> matrix, Place place, int step) {
#pragma unroll
        for (int patch = 0; patch < UNROLL; ++patch) {
            const int depth = place.depth(step, patch);
            sums.add(held[patch], groups[patch], depth, matrix.rows > 0 && depth_left(depth) > 0);
        }
    }

    template <class Sums, class Matrices>
    __device__ void take_steps(Sums& sums, Matrices matrices, int task) {
        const Place place(task);
#pragma unroll 1
        for (int step = 0; step < STEPS; ++step) {
            accumulate(sums, matrices(place.matrix), place, step);
            const bool last = step + 1 == STEPS;
            load(matrices, last ? task + Shape::warps : task, last ? 0 : step + 1);
        }
    }

    static __device__ void store(float (&sums)[ROWS], Place place) {
#pragma unroll
        for (int row = 0; row < ROWS; ++row) {
#pragma unroll
            for (int apart = 1; apart < ALONG; apart *= 2)
                sums[row] += __shfl_xor_sync(
                    WHOLE_WARP, sums[row], apart * (Shape::transposed ? ACROSS : 1)
                );
        }
#pragma unroll
        for (int row = 0; row < ROWS; ++row)
            if (place.along == 0 && (Shape::height % STRIP == 0 || place.row + row < Shape::height))
                partials()[place.matrix][place.split][place.row + row] = sums[row];
    }

public:
    // The first round of tasks that reads the input of this matrix.
    static __device__ constexpr int round_of(int matrix) {
        return matrix * PER_MATRIX / Shape::warps;
    }

    template <class Matrices> static __device__ void prefetch(Matrices matrices) {
        if constexpr (CODED) {
#pragma unroll 1
            for (int number = own_warp(); number < Shape::matrices; number += Shape::warps) {
                const Factors<Shape> own = matrices(number);
                const int rows = min(own.rows, Shape::height);
                prefetch_rows<F>(
                    own.weights, own.row_stride, {own.format, own.expert}, own.first_row, rows
                );
            }
        } else {
#pragma unroll 1
            for (int turn = 0; turn < ROUNDS * STEPS; ++turn) {
                const int task = own_warp() + turn / STEPS * Shape::warps;
                each_vector(matrices, task, turn % STEPS, [](const auto&, Piece piece) {
                    if (piece.count > 0) prefetch_line(piece.data);
                });
            }
        }
    }

    // Load the first weights. The inputs need not be ready.
    template <class Matrices> __device__ void start(Matrices matrices) {
        load(matrices, own_warp(), 0);
    }

    // Every thread calls `before(round)` ahead of each round of tasks.
    template <class Matrices, class Before>
    __device__ void multiply(Matrices matrices, Before before) {
        const int warp = own_warp();
#pragma unroll 1
        for (int round = 0; round < ROUNDS; ++round) {
            before(round);
            const int task = warp + round * Shape::warps;
            if (TASKS % Shape::warps != 0 && task >= TASKS) break;
            const Place place(task);
            float sums[ROWS] = {};
            if constexpr (CODED) {
                const Factors<Shape> own = matrices(place.matrix);
                CodedSums<Shape> coded(
                    own.format, own.expert, own.input, own.first_row + place.row,
                    own.rows - place.row
                );
                take_steps(coded, matrices, task);
                coded.read(sums);
            } else {
                take_steps(sums, matrices, task);
            }
            store(sums, place);
        }
    }

    template <class Matrices> __device__ void multiply(Matrices matrices) {
        multiply(matrices, [](int) {});
    }

    // Once the block has synchronised after `multiply`.
    static __device__ float result(int matrix, int row) {
        float sum = partials()[matrix][0][row];
#pragma unroll
        for (int split = 1; split < Shape::splits; ++split) sum += partials()[matrix][split][row];
        return sum;
    }
};
