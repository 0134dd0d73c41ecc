// From a row's survey to its summary under top-k and top-p: `settle_row` of the Triton kernels.
//
// The maxima of the groups are tokens too. Where those alone reach the goal they bound the cut,
// and the few groups within the bound are *live*. A cluster shares the row if many are.
#pragma once

#include "search.cuh"

struct Settings {
    float temperature, floor;
    int64 top_k;
    float top_p;
};

struct Survey {
    const float *maxima, *sums;
    float *masses, *summaries;
};

template <class Rules> struct Cut {
    using Row = Ranking<Rules>;
    static constexpr int PER_THREAD = ceil_div(Rules::GROUPS, THREADS);

    Search<Rules> search;
    Survey survey;  // of this row
    int member;
    float maxima[PER_THREAD];

    static __device__ int group_of(int each) { return threadIdx.x + each * THREADS; }

    __device__ bool owns(int group) const {
        return group < Rules::GROUPS && (!search.team.together || group % Rules::BLOCKS == member);
    }

    // The last key of the bin in which the maxima reach the goal.
    __device__ uint64 bound(Goal goal) const {
        for (float logit : maxima)
            if (logit >= -LARGEST)
                atomicAdd(search.scratch.bins + search.row.bin_of(logit),
                          search.weight_of(logit, 0, goal.by_mass));
        const int bin = search.cross({false}, [&](uint32) { return goal.weight; }).bin;
        return bin < 0 ? LAST_KEY : search.row.window_of(bin).last;
    }

    // Gives whether this block has a part in the row.
    __device__ bool list_live_groups(uint64 last) {
        bool is_live[PER_THREAD];
        int count = 0;
        for (int each = 0; each < PER_THREAD; ++each) {
            is_live[each] = maxima[each] >= fmaxf(logit_in(last), -LARGEST);
            if (Rules::BLOCKS > 1) count += __syncthreads_count(is_live[each]);
        }
        search.team.together = count > WARPS * IN_FLIGHT;
        if (member && !search.team.together) return false;
        for (int each = 0; each < PER_THREAD; ++each)
            if (is_live[each] && owns(group_of(each)))
                search.scratch.live[atomicAdd(&search.scratch.live_count, 1)] = group_of(each);
        __syncthreads();
        return true;
    }

    // Writes the masses of the groups. The first block gets their total.
    __device__ float weigh_kept(float cut, int last_rank) {
        Scratch& scratch = search.scratch;
        search.for_each_batch([&](const auto& batch) {
            float mass = 0;
            auto add = [&](int, int token, float logit) {
                bool is_kept =
                    (logit > cut) | ((logit == cut) & (Row::token_by_rank(token) <= last_rank));
                mass += is_kept ? search.row.mass_of(logit) : 0;
            };
            search.for_each_logit(batch, add, [&](int strip) {
                mass = sum_lanes(mass);
                if (own_lane() == 0)
                    scratch.kept[search.start_of(batch, strip) / Rules::GROUP] += mass;
                mass = 0;
            });
        });
        // The first block sums them all, so the bits do not depend on the size of the cluster.
        search.team.meet();
        float total = 0;
        for (int each = 0; each < PER_THREAD; ++each)
            if (int group = group_of(each); member == 0 && group < Rules::GROUPS)
                total += survey.masses[group] =
                    *search.team.of_member(scratch.kept + group, group % Rules::BLOCKS);
        if (search.team.together) search.team.meet();
        return sum_block(total, scratch.by_warp[2]);
    }

    __device__ void summarise(float total, float cut, int last_rank) const {
        const float fields[] = {
            search.row.top, fmaxf(total, 1), cut, float(Row::token_by_rank(last_rank))};
        if (threadIdx.x == 0 && member == 0)
            for (int field = 0; field < 4; ++field) survey.summaries[field] = fields[field];
    }

    __device__ void settle(Settings settings) {
        Row& row = search.row;
        float masses[PER_THREAD], top = -LARGEST, total = 0;
        for (int each = 0; each < PER_THREAD; ++each) {
            bool exists = group_of(each) < Rules::GROUPS;
            maxima[each] = exists ? survey.maxima[group_of(each)] + 0.0f : minus_infinity();
            masses[each] = exists ? survey.sums[group_of(each)] : 0;
            top = fmaxf(top, maxima[each]);
        }
        row.top = reduce_block(top, search.scratch.by_warp[0], [](float a, float b) {
            return fmaxf(a, b);
        });
        for (int each = 0; each < PER_THREAD; ++each)
            total += masses[each] *= row.mass_of(maxima[each]);
        total = sum_block(total, search.scratch.by_warp[1]);
        search.per_mass = search.WHOLE_MASS / fmaxf(total, 1);

        const bool is_greedy = settings.temperature == 0;
        const int64 top_k = is_greedy ? 1 : settings.top_k;
        const bool has_k = is_greedy || (0 < top_k && top_k < Rules::SIZE);
        const bool has_p = !is_greedy && settings.top_p < 1, has_floor = settings.floor >= -LARGEST;
        if (!has_k && !has_p && !has_floor) {
            for (int each = 0; each < PER_THREAD; ++each)
                if (member == 0 && owns(group_of(each)))
                    survey.masses[group_of(each)] = masses[each];
            return summarise(total, minus_infinity(), 0);
        }

        // After another limit, top-p is a share of what that one leaves.
        const float share = fmaxf(settings.top_p, 0);
        const Goal count = {false, uint32(top_k)}, least = {false, Rules::MIN_TOKENS};
        const Goal nucleus = {
            true, search.portion(share, search.WHOLE_MASS), has_k || has_floor ? share : -1};
        uint64 last = has_k || !has_floor ? bound(has_k ? count : nucleus) : LAST_KEY;
        if (Rules::MIN_TOKENS > 1 && !has_k) last = max(last, bound(least));
        if (has_floor)
            last = min(last, row.key_of(fminf(settings.floor + 0.0f, row.top), ALL_TIES));
        if (!list_live_groups(last)) return;

        // One loop, so that the search is in the instruction cache when it runs again.
        enum { COUNT, LEAST, NUCLEUS };
        uint64 protected_key = 0;
#pragma unroll 1
        for (int limit = has_k ? COUNT : LEAST; limit <= (has_p ? NUCLEUS : COUNT); ++limit) {
            if (limit == LEAST && Rules::MIN_TOKENS <= 1) continue;
            const Goal goal = limit == COUNT ? count : limit == LEAST ? least : nucleus;
            const uint64 key = search.key_that_reaches(goal, last);
            if (limit == LEAST) protected_key = key;
            else if (limit == NUCLEUS) last = max(key, protected_key);
            else last = Rules::EXACT_K || is_greedy ? key : key | ALL_TIES;
        }
        const bool is_empty = total == 0;
        const float cut = is_empty ? minus_infinity() : logit_in(last);
        const int last_rank = is_empty ? 0 : last & ALL_TIES;
        summarise(weigh_kept(cut, last_rank), cut, last_rank);
    }
};

template <class Rules> __device__ void cut_row(const Rules& rules, Survey survey, int block) {
    Scratch& scratch = shared_memory<Scratch>();
    for (int place = threadIdx.x; place < BINS; place += THREADS)
        scratch.bins[place] = 0, scratch.kept[place] = 0;
    if (threadIdx.x == 0) scratch.found_count = scratch.live_count = 0;
    await_earlier_kernel();
    start_next_kernel();

    const int row = block / Rules::BLOCKS;
    const Settings settings = rules.settings(row, row / Rules::PER_REQUEST);
    const float temperature = settings.temperature == 0 ? 1 : settings.temperature;
    const int64 first = int64(row) * Rules::GROUPS;
    const auto* data = rules.data + row / Rules::PER_REQUEST * rules.request_stride +
                       row % Rules::PER_REQUEST * rules.row_stride;
    Cut<Rules> cut = {
        {scratch, {data, temperature, 1 / temperature}},
        {survey.maxima + first, survey.sums + first, survey.masses + first,
         survey.summaries + 4 * row},
        block % Rules::BLOCKS,
    };
    cut.settle(settings);
}
