// Shared memory, within a block and across a cluster. Before sm_90 a cluster is one block.
#pragma once

template <class Shared> __device__ inline Shared& shared_memory() {
    extern __shared__ __align__(16) unsigned char bytes[];
    return *reinterpret_cast<Shared*>(bytes);
}

__device__ inline void meet_cluster() {
#if __CUDA_ARCH__ >= 900
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
#endif
}

// The same place in the shared memory of another block.
template <class Shared> __device__ inline Shared* in_block(Shared* place, int block) {
#if __CUDA_ARCH__ >= 900
    asm("mapa.u64 %0, %0, %1;" : "+l"(place) : "r"(block));
#endif
    return place;
}
