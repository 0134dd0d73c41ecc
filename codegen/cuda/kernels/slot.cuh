// The slot schedule in one cooperative launch: router, both projections and the finalize step.
//
// A few tokens at a time go through the stages. Memory should never idle, so a block loads the
// first weights of its next job before it finishes the current one, even across a grid barrier.
#pragma once

#include "choices.cuh"
#include "stages.cuh"

// Run this block's jobs of a stage that has been started. `start_next_stage` is called as soon as
// the last weights are used, and `after(round)` when any other round's results are stored.
//
// Memory would idle while a warp decodes. So quantised weights go to L2 a round ahead.
template <class Stage, class Start, class After, class Prefetch>
__device__ inline void
run(Stage& stage, Start start_next_stage, After after, Prefetch prefetch_next_stage) {
    constexpr int LAST = Stage::Job::ROUNDS - 1;
#pragma unroll 1
    for (int round = 0;; ++round) {
        if constexpr (Stage::Shape::reads_ahead) {
            if (round < LAST) stage.prefetch(round + 1);
            else prefetch_next_stage();
        }
        stage.multiply(round);
        if (round == LAST) break;
        stage.start(round + 1);
        __syncthreads();
        stage.finish(round);
        __syncthreads();
        after(round);
    }
    start_next_stage();
    __syncthreads();
    stage.finish(LAST);
}

constexpr auto NOTHING = [](auto...) {};

template <class Batch, class Router, class Routed, class Shared, class Epilogue>
__device__ inline void run_batch(
    Batch batch, GridBarrier& barrier, const Router& router, const Routed& routed,
    const Shared& shared, const Epilogue& epilogue
) {
    using Chosen = Choices<Routed, Batch::size>;
    using Projection = typename Router::Projection;
    using Up = UpStage<Routed, Chosen, Batch>;
    __shared__ Chosen chosen;

    // The up projection has one barrier for its early rounds and one for the rest. So the blocks
    // have work to do while each of them completes.
    constexpr int ROUNDS = Up::Job::ROUNDS, LATE = ceil_div(ROUNDS, 3 * Batch::size);
    constexpr int EARLY = ROUNDS - LATE;
    constexpr int READY = EARLY * Batch::blocks / Up::Job::PER_ITEM;
    constexpr bool STAGGERED = Product<typename Routed::Down>::round_of(READY) > 0;

    if constexpr (present<Projection>) {
        LogitsStage<Projection, Batch> logits{router.projection, batch};
        logits.start(0);
        run(logits, NOTHING, NOTHING, NOTHING);
        barrier.arrive();
    }
    const auto choose = [&] {
        if constexpr (present<Projection>) barrier.wait();
        route(router, chosen, batch);
    };

    Up up{routed, chosen, batch};
    if constexpr (present<Shared>) {
        // It needs no routing, so its first weights arrive meanwhile.
        UpStage<Shared, Batch, Batch> shared_up{shared, batch, batch};
        shared_up.start(0);
        choose();
        run(shared_up, [&] { up.start(0); }, NOTHING, NOTHING);
    } else {
        choose();
        up.start(0);
    }

    DownStage<Routed, Chosen, Shared, Epilogue, Batch, READY> down{
        {routed, chosen}, shared, epilogue, batch, barrier
    };
    if constexpr (Up::Shape::reads_ahead) up.prefetch(0);
    const auto after_round = [&](int round) {
        if (STAGGERED && round + 1 == EARLY) barrier.arrive();
    };
    run(up, [&] { down.start(0); }, after_round, [&] { down.prefetch(0); });
    if (STAGGERED) barrier.wait();
    barrier.arrive();  // the down stage waits, once it needs a late slot
    start_next_kernel();  // any sooner, and what it prefetches would leave L2 again
    run(down, NOTHING, NOTHING, NOTHING);
}

// With ONE_BATCH there are exactly `Batch::size` tokens. The code is quicker without the loop.
template <class Batch, bool ONE_BATCH, class Router, class... Parts>
__device__ inline void slot_layer(int tokens, const Router& router, const Parts&... parts) {
    const Batch first{0, Batch::size};
    if constexpr (present<typename Router::Projection>)
        LogitsStage<typename Router::Projection, Batch>{router.projection, first}.prefetch(0);
    router.prefetch();
    await_earlier_kernel();
    GridBarrier barrier;
    if constexpr (ONE_BATCH) {
        run_batch(first, barrier, router, parts...);
    } else {
        for (int done = 0; done < tokens; done += Batch::size) {
            run_batch(Batch{done, min(tokens - done, Batch::size)}, barrier, router, parts...);
            __syncthreads();
        }
    }
}
