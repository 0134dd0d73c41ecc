// The table through which the sort hands out the work of a grouped GEMM.
#pragma once

#include "basics.cuh"

// An expert's rows are cut into equal spans, each as tall as one cluster can take.
struct alignas(16) Span {
    int expert, first_row, rows;  // of the whole expert
    int index;                    // among the expert's spans
};

struct alignas(16) JobTable {
    int spans;
    int claimed;  // jobs that blocks have taken, beyond the first of each

    __device__ Span& span(int index) { return reinterpret_cast<Span*>(this + 1)[index]; }
};

// One block of columns of one tile of sorted rows.
struct alignas(16) Job {
    int expert, first_row, height, column;
};
