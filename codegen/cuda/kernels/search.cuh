// The token at which a row's running count or mass reaches a goal, without a sort.
//
// Histograms of weight narrow a window of keys, digit by digit. Once the window's keys fit in
// shared memory the row is not read again, and a few keys are ranked against each other. Weights
// are integers, so the order of the atomic sums changes nothing.
#pragma once

#include "ranking.cuh"

constexpr int MAX_GROUPS = BINS, LISTED = 4096, FEW = 128;
constexpr int IN_FLIGHT = 128 / WARPS;  // groups that a warp reads at once

struct Crossing {
    int bin;      // negative if the goal is out of reach
    uint32 left;  // of the goal, at the start of that bin
};

struct alignas(BINS / THREADS * 4) OwnBins {
    static constexpr int COUNT = BINS / THREADS;
    uint32 each[COUNT];
};

struct Scratch {
    uint64 list[LISTED], found[LISTED], answer;
    alignas(OwnBins) uint32 bins[BINS];
    uint32 weights[FEW], warp_weights[32];
    float kept[MAX_GROUPS], by_warp[3][32];
    short live[MAX_GROUPS];
    int found_count, live_count;
    Crossing crossing;
};

// A weight to reach, or a share of the window's whole weight.
struct Goal {
    bool by_mass;
    uint32 weight;
    float share = -1;
};

template <class Rules> struct Search {
    using Row = Ranking<Rules>;
    static constexpr uint32 WHOLE_MASS = 1u << 31;

    struct Batch {
        int place, offset, strips;  // its first in the list of live groups, and where in a group
        typename Row::Entries entries[IN_FLIGHT];
    };

    Scratch& scratch;
    Row row;
    float per_mass;  // makes the row's mass WHOLE_MASS
    Team<Rules::BLOCKS> team = {false};
    Window listed_window = Window{1, 0};
    int listed = 0;
    bool is_backwards = false;

    static __device__ uint32 portion(float share, uint32 whole) {
        double exact = double(share) * whole;
        return max(1u, Rules::INCLUSIVE_P ? uint32(exact) + 1 : uint32(ceil(exact)));
    }

    static __device__ uint32 within(Goal goal, uint32 whole) {
        return min(whole, goal.share < 0 ? goal.weight : portion(goal.share, whole));
    }

    // Tokens round up at different points, so that the errors of equal logits cancel. Token 0 has
    // the least weight for its logit.
    __device__ uint32 weight_of(float logit, uint32 token, bool by_mass) const {
        const float nudge = (token % Row::STRIP + 0.5f) / Row::STRIP;
        return by_mass ? uint32(fmaf(row.mass_of(logit), per_mass, nudge)) : 1;
    }

    __device__ uint32 weight_of(uint64 key, bool by_mass) const {
        return weight_of(logit_in(key), Row::token_by_rank(key & ALL_TIES), by_mass);
    }

    // Calls take(batch) with several strips of this block's live groups at a time.
    // Each pass starts where the last one ended, which is still in L2.
    template <class Take> __device__ void for_each_batch(Take take) {
        const int count = uniform(scratch.live_count), warp = own_warp();
        const int batches = ceil_div(count - warp, WARPS * IN_FLIGHT);
        is_backwards = !is_backwards;
#pragma unroll 1
        for (int done = 0; done < batches; ++done) {
            const int place = warp + (is_backwards ? batches - 1 - done : done) * WARPS * IN_FLIGHT;
#pragma unroll 1
            for (int offset = 0; offset < Rules::GROUP; offset += Row::STRIP) {
                Batch batch = {place, offset, ceil_div(count - place, WARPS)};
#pragma unroll
                for (int strip = 0; strip < IN_FLIGHT; ++strip)
                    if (strip < batch.strips)
                        batch.entries[strip] = row.read(start_of(batch, strip));
                take(batch);
            }
        }
    }

    __device__ int start_of(const Batch& batch, int strip) const {
        return scratch.live[batch.place + WARPS * strip] * Rules::GROUP + batch.offset;
    }

    // Calls take(number, token, logit) for each of this lane's tokens, and end(strip).
    template <class Take, class End>
    __device__ void for_each_logit(const Batch& batch, Take take, End end) const {
#pragma unroll
        for (int strip = 0; strip < IN_FLIGHT; ++strip) {
            if (strip >= batch.strips) return;
#pragma unroll
            for (int entry = 0; entry < Row::PER_LANE; ++entry) {
                int token = Row::token_of(start_of(batch, strip), entry);
                take(strip * Row::PER_LANE + entry, token,
                     row.logit_of(batch.entries[strip].each[entry], token));
            }
            end(strip);
        }
    }

    // Few tokens are near a window. So a lane first marks its own, and then reads only those again.
    template <class Take> __device__ void for_each_key(Window window, Take take) {
        auto offer = [&](uint64 key) {
            if (window.holds(key)) take(key);
        };
        if (listed_window.holds(window)) {
            for (int place = threadIdx.x; place < listed; place += THREADS)
                offer(scratch.list[place]);
            return;
        }
        const float high = fminf(logit_in(window.first), LARGEST);
        const float low = fmaxf(logit_in(window.last), -LARGEST);
        for_each_batch([&](const Batch& batch) {
            uint32 marks = 0;
            auto mark = [&](int bit, int, float logit) {
                if (low <= logit && logit <= high) marks |= 1u << bit;
            };
            for_each_logit(batch, mark, [](int) {});
            for (; marks; marks &= marks - 1) {
                int bit = __ffs(marks) - 1;
                int token =
                    Row::token_of(start_of(batch, bit / Row::PER_LANE), bit % Row::PER_LANE);
                offer(row.key_of(row.logit_of(row.data[token], token), Row::token_by_rank(token)));
            }
        });
    }

    // Gives every block of the team all the keys of the window, if they fit.
    __device__ void gather(Window window) {
        const Team<Rules::BLOCKS> finders = {team.together && !listed_window.holds(window)};
        for_each_key(window, [&](uint64 key) {
            int place = atomicAdd(&scratch.found_count, 1);
            if (place < LISTED) scratch.found[place] = key;
        });
        finders.meet();
        // Each block's finds are copied by warps of their own.
        const int finder = threadIdx.x / 32 % finders.size(), copiers = THREADS / finders.size();
        const uint32 count =
            own_lane() < finders.size() ? *finders.of_member(&scratch.found_count, own_lane()) : 0;
        const int start = __reduce_add_sync(WHOLE_WARP, own_lane() < finder ? count : 0);
        const int found = __reduce_add_sync(WHOLE_WARP, own_lane() == finder ? count : 0);
        listed = __reduce_add_sync(WHOLE_WARP, count);
        listed_window = listed <= LISTED ? window : Window{1, 0};
        const uint64* finds = finders.of_member(scratch.found, finder);
        if (listed <= LISTED)
            for (int n = threadIdx.x / 32 / finders.size() * 32 + own_lane(); n < found;
                 n += copiers)
                scratch.list[start + n] = finds[n];
        finders.meet();
        if (threadIdx.x == 0) scratch.found_count = 0;
    }

    // Sums the members' histograms, and empties them. `aim` makes the goal of the whole weight.
    template <class Aim> __device__ Crossing cross(Team<Rules::BLOCKS> members, Aim aim) const {
        OwnBins* place = reinterpret_cast<OwnBins*>(scratch.bins) + threadIdx.x;
        members.meet();
        OwnBins bins = *members.of_member(place, 0);
        if (members.size() > 1) {
#pragma unroll
            for (int member = 1; member < Rules::BLOCKS; ++member) {
                const OwnBins more = *members.of_member(place, member);
                for (int bin = 0; bin < OwnBins::COUNT; ++bin) bins.each[bin] += more.each[bin];
            }
        }
        uint32 own = 0;
        for (uint32 weight : bins.each) own += weight;
        const uint32 through = running_sum(own);
        if (own_lane() == 31) scratch.warp_weights[threadIdx.x / 32] = through;
        members.meet();
        *place = {};
        const uint32 each = own_lane() < WARPS ? scratch.warp_weights[own_lane()] : 0;
        const uint32 whole = __reduce_add_sync(WHOLE_WARP, each), goal = aim(whole);
        uint32 ahead =
            __reduce_add_sync(WHOLE_WARP, own_lane() < threadIdx.x / 32 ? each : 0) + through - own;
        if (ahead < goal && goal <= ahead + own)
            for (int bin = 0; bin < OwnBins::COUNT; ahead += bins.each[bin++])
                if (ahead < goal)
                    scratch.crossing = {int(threadIdx.x * OwnBins::COUNT + bin), goal - ahead};
        __syncthreads();
        return 0 < goal && goal <= whole ? scratch.crossing : Crossing{-1, 0};
    }

    __device__ uint64 rank_the_few(Goal goal, Window window) const {
        constexpr int SHARERS = THREADS / FEW;
        if (threadIdx.x < listed) {
            const uint64 key = scratch.list[threadIdx.x];
            scratch.weights[threadIdx.x] = window.holds(key) ? weight_of(key, goal.by_mass) : 0;
        }
        __syncthreads();
        const int own = threadIdx.x / SHARERS;
        const uint64 key = scratch.list[own];
        uint32 ahead = 0, whole = 0;
        for (int other = threadIdx.x % SHARERS; other < listed; other += SHARERS) {
            whole += scratch.weights[other];
            ahead += scratch.list[other] < key ? scratch.weights[other] : 0;
        }
        ahead = sum_lanes<SHARERS>(ahead);
        const uint32 weight = within(goal, sum_lanes<SHARERS>(whole));
        if (own < listed && ahead < weight && weight <= ahead + scratch.weights[own])
            scratch.answer = key;
        __syncthreads();
        return weight ? scratch.answer : window.last;
    }

    // A digit is the bin of a key if `shift` is BIN_SHIFT, and else counts from the window's start.
    __device__ void fill_histogram(Window window, int shift, bool by_mass) {
        if (window.is_whole())
            return for_each_batch([&](const Batch& batch) {
                auto add = [&](int number, int, float logit) {
                    // What has no weight adds a zero to a bin of its own lane, which saves a
                    // branch.
                    const bool exists = logit >= -LARGEST;
                    const int token = Row::token_of(0, number % Row::PER_LANE);
                    atomicAdd(scratch.bins + (exists ? row.bin_of(logit) : own_lane()),
                              weight_of(logit, token, by_mass) * exists);
                };
                for_each_logit(batch, add, [](int) {});
            });
        for_each_key(window, [&](uint64 key) {
            uint32 digit = (key - window.first) >> shift;
            atomicAdd(scratch.bins + digit, weight_of(key, by_mass));
        });
    }

    // Among the keys up to `last`. A goal out of reach gives the last of those with a weight.
    __device__ uint64 key_that_reaches(Goal goal, uint64 last) {
        Window window = {0, last};
        auto has_few = [&] { return listed_window.holds(window) && listed <= FEW; };
#pragma unroll 1
        for (int shift = BIN_SHIFT;;) {
            if (!window.is_whole() && !has_few()) gather(window);
            if (has_few()) return rank_the_few(goal, window);
            fill_histogram(window, shift, goal.by_mass);
            const Crossing crossing = cross({team.together && !listed_window.holds(window)},
                                            [&](uint32 whole) { return within(goal, whole); });
            if (crossing.bin < 0) return window.last;
            const uint64 first = window.first + (uint64(crossing.bin) << shift);
            if (shift == 0) return first;
            Window next = {first, first + ((1ull << shift) - 1)};
            if (shift == BIN_SHIFT) next = row.window_of(crossing.bin);
            window = {next.first, min(next.last, window.last)};
            shift = max(64 - DIGIT_BITS - __clzll(window.last - window.first), 0);
            goal = {goal.by_mass, crossing.left};
        }
    }
};
