// Which expert each slot of a few tokens goes to, and with what weight.
#pragma once

#include "scores.cuh"

enum class IdRule { drop, clamp, wrap };

// What the router chose for a batch of tokens. Each block has its own copy.
//
// The stages take the slots in the order of their experts, so that L2 serves all but the first
// that share one. A slot's position in that order is its *turn*.
template <class Experts, int TOKENS> class Choices {
    static constexpr int SLOTS = TOKENS * Experts::top_k;
    int experts[SLOTS];  // negative if the slot is dropped
    float weights[SLOTS];
    short turns[SLOTS], slots[SLOTS];

public:
    template <class Weight>
    __device__ void record(
        int token, const Row<Experts::top_k>& ids, const Row<Experts::top_k>& factors
    ) {
        const int first = token * Experts::top_k;
        each_number<float>(ids, [&](int choice, float id) {
            if (id < 0 && Experts::ids_below == IdRule::wrap) id += Experts::count;
            if (id < 0 && Experts::ids_below == IdRule::clamp) id = 0;
            if (id >= Experts::count)
                id = Experts::ids_above == IdRule::clamp ? Experts::count - 1 : -1;
            experts[first + choice] = id < 0 ? -1 : int(id);
        });
        each_number<Weight>(factors, [&](int choice, Weight factor) {
            weights[first + choice] = widen(factor);
        });
    }

    __device__ void drop(int token) {
        for (int choice = threadIdx.x % 32; choice < Experts::top_k; choice += 32)
            experts[token * Experts::top_k + choice] = -1;
    }

    // The whole block calls this, once each token is recorded or dropped.
    __device__ void sort() {
        __syncthreads();
        if constexpr (TOKENS > 1) {
            for (int slot = threadIdx.x; slot < SLOTS; slot += blockDim.x) {
                int turn = 0;
#pragma unroll 32
                for (int other = 0; other < SLOTS; ++other)
                    turn += experts[other] > experts[slot] - (other < slot);
                turns[slot] = turn;
                slots[turn] = slot;
            }
            __syncthreads();
        }
    }

    __device__ int slot(int turn) const { return TOKENS > 1 ? slots[turn] : turn; }
    __device__ int turn(int slot) const { return TOKENS > 1 ? turns[slot] : slot; }
    __device__ int expert(int slot) const { return experts[slot]; }
    __device__ float weight(int slot) const { return weights[slot]; }
};

// Tokens that go through the stages together. Slots and tokens are counted from `first`.
template <int MOST_TOKENS, int BLOCKS> struct Batch {
    static constexpr int size = MOST_TOKENS, blocks = BLOCKS;
    int64 first;
    int tokens;

    // A shared expert's choices: each token has one slot.
    __device__ int slot(int turn) const { return turn; }
    __device__ int turn(int slot) const { return slot; }
    __device__ int expert(int slot) const { return slot < tokens ? 0 : -1; }
    __device__ float weight(int) const { return 1.0f; }
};

// Every block routes every token, one in each warp. That is quicker than to wait for one that does.
template <class Router, class Chosen, class Batch>
__device__ inline void route(const Router& router, Chosen& chosen, Batch batch) {
    static_assert(Batch::size <= MOST_ROWS);
    if (const int token = own_warp(); token < batch.tokens)
        router.route(batch.first + token, [&](const auto& ids, const auto& weights) {
            chosen.template record<typename Router::Weight>(token, ids, weights);
        });
    else if (token < Batch::size)
        chosen.drop(token);
    chosen.sort();
}
