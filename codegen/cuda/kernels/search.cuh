// The token at which a row's running count or mass reaches a goal, without a sort.
//
// Histograms of weight narrow a window of keys, digit by digit. Once the window's keys fit in
// shared memory the row is not read again, and a few keys are ranked against each other. Weights
// are integers, so the order of the atomic sums changes nothing.
#pragma once

#include "ranking.cuh"

constexpr int MAX_GROUPS = 2 * THREADS, LISTED = 4096, FEW = 128;
constexpr int IN_FLIGHT = 4;  // groups that a warp reads at once

struct Crossing {
    int bin;      // negative if the goal is out of reach
    uint32 left;  // of the goal, at the start of that bin
};

struct Scratch {
    uint64 list[LISTED], found[LISTED], answer;
    alignas(8) uint32 bins[BINS];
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

    Scratch& scratch;
    Row row;
    float per_mass;  // makes the row's mass WHOLE_MASS
    Team<Rules::BLOCKS> team = {false};
    uint64 listed_first = 1, listed_last = 0;
    int listed = 0;

    static __device__ uint32 portion(float share, uint32 whole) {
        double exact = double(share) * whole;
        return max(1u, Rules::INCLUSIVE_P ? uint32(exact) + 1 : uint32(ceil(exact)));
    }

    static __device__ uint32 within(Goal goal, uint32 whole) {
        return min(whole, goal.share < 0 ? goal.weight : portion(goal.share, whole));
    }

    __device__ uint32 weight_of(float logit, bool by_mass) const {
        return by_mass ? __float2uint_rn(row.mass_of(logit) * per_mass) : 1;
    }

    // Calls take(group, first token, entries) for each strip of this block's live groups.
    template <class Take> __device__ void for_each_strip(Take take) const {
        const int count = scratch.live_count;
#pragma unroll 1
        for (int start = threadIdx.x / 32; start < count; start += 32 * IN_FLIGHT) {
            for (int offset = 0; offset < Rules::GROUP; offset += Row::STRIP) {
                typename Row::Entries entries[IN_FLIGHT];
                int groups[IN_FLIGHT];
#pragma unroll
                for (int each = 0; each < IN_FLIGHT; ++each) {
                    groups[each] = scratch.live[min(start + 32 * each, count - 1)];
                    entries[each] = row.read(groups[each] * Rules::GROUP + offset);
                }
#pragma unroll
                for (int each = 0; each < IN_FLIGHT; ++each)
                    if (start + 32 * each < count)
                        take(groups[each], groups[each] * Rules::GROUP + offset, entries[each]);
            }
        }
    }

    __device__ bool is_listed(uint64 first, uint64 last) const {
        return listed_first <= first && last <= listed_last;
    }

    template <class Take> __device__ void for_each_key(uint64 first, uint64 last, Take take) const {
        auto offer = [&](uint64 key, float logit) {
            if (key - first <= last - first) take(key, logit);
        };
        if (is_listed(first, last)) {
            for (int place = threadIdx.x; place < listed; place += THREADS)
                offer(scratch.list[place], logit_in(scratch.list[place]));
            return;
        }
        const uint32 first_bin = first >> BIN_SHIFT, bins = (last >> BIN_SHIFT) - first_bin;
        for_each_strip([&](int, int start, typename Row::Entries entries) {
#pragma unroll
            for (int entry = 0; entry < Row::PER_LANE; ++entry) {
                int token = Row::token_of(start, entry);
                float logit = row.logit_of(entries.each[entry], token);
                if (row.bin_of(logit) - first_bin <= bins && logit >= -LARGEST)
                    offer(row.key_of(logit, Row::token_by_rank(token)), logit);
            }
        });
    }

    // Gives every block of the team all the keys of the window, if they fit.
    __device__ void gather(uint64 first, uint64 last) {
        const Team<Rules::BLOCKS> finders = {team.together && !is_listed(first, last)};
        for_each_key(first, last, [&](uint64 key, float) {
            int place = atomicAdd(&scratch.found_count, 1);
            if (place < LISTED) scratch.found[place] = key;
        });
        finders.meet();
        int counts[Rules::BLOCKS];
        listed = 0;
#pragma unroll
        for (int member = 0; member < Rules::BLOCKS; ++member) {
            bool exists = member < finders.size();
            listed += counts[member] = exists ? *finders.of_member(&scratch.found_count, member) : 0;
        }
        const bool fits = listed <= LISTED;
        for (int place = threadIdx.x; fits && place < listed; place += THREADS) {
            int finder = 0, own = place;
#pragma unroll
            for (int member = 0; member + 1 < Rules::BLOCKS; ++member)
                if (finder == member && own >= counts[member]) own -= counts[member], ++finder;
            scratch.list[place] = *finders.of_member(scratch.found + own, finder);
        }
        finders.meet();
        if (threadIdx.x == 0) scratch.found_count = 0;
        listed_first = fits ? first : 1, listed_last = fits ? last : 0;
    }

    // Sums the members' histograms, and empties them. `aim` makes the goal of the whole weight.
    template <class Aim> __device__ Crossing cross(Team<Rules::BLOCKS> members, Aim aim) const {
        uint64* pair = reinterpret_cast<uint64*>(scratch.bins) + threadIdx.x;
        members.meet();
        uint64 both = 0;
#pragma unroll
        for (int member = 0; member < Rules::BLOCKS; ++member)
            if (member < members.size()) both += *members.of_member(pair, member);
        const uint32 even = both, own = even + (both >> 32), through = running_sum(own);
        if (own_lane() == 31) scratch.warp_weights[threadIdx.x / 32] = through;
        members.meet();
        *pair = 0;
        const uint32 each = scratch.warp_weights[own_lane()];
        const uint32 whole = __reduce_add_sync(WHOLE_WARP, each), goal = aim(whole);
        const uint32 ahead =
            __reduce_add_sync(WHOLE_WARP, own_lane() < threadIdx.x / 32 ? each : 0) + through - own;
        if (ahead < goal && goal <= ahead + own) {
            bool is_odd = goal > ahead + even;
            scratch.crossing = {int(2 * threadIdx.x + is_odd), goal - ahead - is_odd * even};
        }
        __syncthreads();
        return 0 < goal && goal <= whole ? scratch.crossing : Crossing{-1, 0};
    }

    __device__ uint64 rank_the_few(Goal goal, uint64 last) const {
        constexpr int SHARERS = THREADS / FEW;
        if (threadIdx.x < listed)
            scratch.weights[threadIdx.x] =
                weight_of(logit_in(scratch.list[threadIdx.x]), goal.by_mass);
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
        return weight ? scratch.answer : last;
    }

    // Among the keys up to `last`. A goal out of reach gives the last of those with a weight.
    __device__ uint64 key_that_reaches(Goal goal, uint64 last) {
        uint64 first = 0;
#pragma unroll 1
        for (int shift = BIN_SHIFT;; shift = max(shift - DIGIT_BITS, 0)) {
            if (last - first < LAST_KEY) gather(first, last);
            const bool has_all = is_listed(first, last);
            if (has_all && listed <= FEW) return rank_the_few(goal, last);
            for_each_key(first, last, [&](uint64 key, float logit) {
                if (uint32 weight = weight_of(logit, goal.by_mass))
                    atomicAdd(scratch.bins + uint32((key - first) >> shift), weight);
            });
            const Crossing crossing = cross({team.together && !has_all},
                                            [&](uint32 whole) { return within(goal, whole); });
            if (crossing.bin < 0) return last;
            first += uint64(crossing.bin) << shift;
            last = min(last, first + ((1ull << shift) - 1));
            if (shift == 0) return first;
            goal = {goal.by_mass, crossing.left};
        }
    }
};
