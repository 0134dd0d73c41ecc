// Shared memory, within a block and across a cluster. Before sm_90 a cluster is one block.
#pragma once

template <class Shared> __device__ inline Shared& shared_memory() {
    extern __shared__ __align__(16) unsigned char bytes[];
    return *reinterpret_cast<Shared*>(bytes);
}

// Publishes only what a block wrote to its own shared memory. The barrier's default would wait for
// global memory too.
__device__ inline void meet_cluster() {
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
    asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
    asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory");
#elif __CUDA_ARCH__ >= 900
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
