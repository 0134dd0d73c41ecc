// The table through which the sort hands out the work of a grouped GEMM.
#pragma once

#include "basics.cuh"

// An expert has one for each of the equal tiles that its rows are cut into.
struct alignas(16) Entry {
    int expert, first_row, rows;  // of the whole expert
    int tile;                     // among its own
};

struct alignas(16) JobTable {
    int tiles;
    int claimed;  // jobs that blocks have taken, beyond the first of each

    __device__ Entry& entry(int index) { return reinterpret_cast<Entry*>(this + 1)[index]; }
};

// One block of columns of one tile of sorted rows.
struct alignas(16) Job {
    int expert, first_row, height, column;
};
