// Hopper's asynchronous machinery. Addresses in shared memory are 32-bit numbers.
#pragma once

#include "warp.cuh"

struct alignas(64) TensorMap { uint64 opaque[16]; };

constexpr int GROUP_THREADS = 128;  // four warps, which issue a matrix product together

__device__ inline uint32 shared_address(const void* pointer) {
    return uint32(__cvta_generic_to_shared(pointer));
}

// `number` tells apart the sets of groups that meet.
template <int GROUPS = 1> __device__ inline void sync_group(int number) {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + number), "n"(GROUPS * GROUP_THREADS) : "memory");
}

// One thread of the warp, always the same.
__device__ inline bool elected() {
    int result;
    asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.b32 %0, 1, 0, p;\n}"
                 : "=r"(result));
    return result;
}

template <int COUNT> __device__ inline void give_registers() {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT> __device__ inline void take_registers() {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// A phase ends when the set number of arrivals, and all the bytes announced, have come.
struct Barrier {
    uint32 address;

    __device__ void init(int arrivals) const {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;\nfence.mbarrier_init.release.cluster;"
                     ::"r"(address), "r"(arrivals) : "memory");
    }
    __device__ void arrive() const {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address) : "memory");
    }
    __device__ void arrive_expecting(int bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                     ::"r"(address), "r"(bytes) : "memory");
    }
    __device__ void expect(int bytes) const {
        asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;"
                     ::"r"(address), "r"(bytes) : "memory");
    }
    __device__ void arrive_after_own_copies() const {
        asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];"
                     ::"r"(address) : "memory");
    }
    __device__ void wait(uint32 parity) const {
        asm volatile("{\n.reg .pred done;\nagain:\n"
                     "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
                     "@!done bra again;\n}"
                     ::"r"(address), "r"(parity) : "memory");
    }
};

// Sixteen bytes, or zeros.
__device__ inline void copy_async(uint32 target, const void* source, bool exists) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
                 ::"r"(target), "l"(source), "r"(exists ? 16 : 0) : "memory");
}

__device__ inline void copy_word_async(uint32 target, const void* source) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(target), "l"(source) : "memory");
}

// A box of a three-dimensional tensor.
struct Box {
    const TensorMap* map;
    int x, y, z;

    template <bool READ_ONCE> __device__ void load(uint32 target, Barrier landed) const {
#define LOAD_BOX "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
        if constexpr (READ_ONCE) {
            uint64 policy;
            asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
            asm volatile(LOAD_BOX ".L2::cache_hint [%0], [%1, {%2, %3, %4}], [%5], %6;"
                         ::"r"(target), "l"(map), "r"(x), "r"(y), "r"(z), "r"(landed.address),
                         "l"(policy) : "memory");
        } else {  // an explicit evict_normal is slower than no hint
            asm volatile(LOAD_BOX " [%0], [%1, {%2, %3, %4}], [%5];"
                         ::"r"(target), "l"(map), "r"(x), "r"(y), "r"(z), "r"(landed.address)
                         : "memory");
        }
    }
    __device__ void store(uint32 source) const {
        asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group "
                     "[%0, {%1, %2, %3}], [%4];"
                     ::"l"(map), "r"(x), "r"(y), "r"(z), "r"(source) : "memory");
    }
};

__device__ inline void prefetch_map(const TensorMap* map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(map) : "memory");
}

__device__ inline void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Until all but the last PENDING commits have left shared memory.
template <int PENDING> __device__ inline void await_stores() {
    asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}

__device__ inline void write_shared(uint32 target, uint4 value) {
    asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
                 ::"r"(target), "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w));
}

template <int BYTES> __device__ inline uint32 read_shared(uint32 source) {
    uint32 bits;
    if constexpr (BYTES == 1) asm volatile("ld.shared.u8 %0, [%1];" : "=r"(bits) : "r"(source));
    else asm volatile("ld.shared.u16 %0, [%1];" : "=r"(bits) : "r"(source));
    return bits;
}

// Between a thread's writes to shared memory and a store or a product that reads them.
__device__ inline void show_to_async_units() {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

struct Matrices { uint32 pairs[4]; };  // a thread's part of a warp's four matrices of 8 x 8

// Lane 8 m + i says where column i of matrix m goes.
__device__ inline void write_transposed(uint32 target, const Matrices& four) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};"
                 ::"r"(target), "r"(four.pairs[0]), "r"(four.pairs[1]), "r"(four.pairs[2]),
                 "r"(four.pairs[3]) : "memory");
}

// Tiles in shared memory are lines of 128 bytes. Each line permutes its eight parts of 16.
constexpr int LINE_BYTES = 128;
constexpr int LINE = 64;  // numbers

__device__ inline uint32 swizzled(int line, int part) {
    return line * LINE_BYTES + (part ^ line % 8) * 16;
}

// Such a tile as an operand of a matrix product: 1024 bytes from eight lines to the next eight.
struct Operand {
    static constexpr uint64 STRIDE = 1024 >> 4, SWIZZLE_128 = 1;
    uint64 descriptor;

    __device__ explicit Operand(uint32 address)
        : descriptor(SWIZZLE_128 << 62 | STRIDE << 32 | STRIDE << 16 | (address & 0x3ffff) >> 4) {}
    __device__ uint64 at(int bytes) const { return descriptor + bytes / 16; }
};

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

// Until all are done but those since the PENDING calls before.
template <int PENDING> __device__ inline void await_products() {
    asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned %0;"
                 ::"n"(PENDING) : "memory");
}

// The compiler does not know that a product writes its sums late. This keeps their uses below.
__device__ inline void pin(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }
__device__ inline void pin(uint32& pair) { asm volatile("" : "+r"(pair)::"memory"); }
