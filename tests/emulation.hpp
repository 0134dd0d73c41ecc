// What `cut.cuh` needs of a GPU, on a CPU. It takes the place of basics, cluster and warp.cuh.
// Each thread is a coroutine that runs until its next barrier, so a missing barrier shows.
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __launch_bounds__(...)
#define __cluster_dims__(...)

using std::max, std::min;
using int64 = long long;
using uint32 = unsigned;
using uint64 = unsigned long long;
struct bfloat16 { unsigned short bits; };
template <class A, class B> constexpr bool same_type = std::is_same_v<A, B>;
constexpr int BLOCK = 512;
constexpr uint32 WHOLE_WARP = ~0u;
constexpr int ceil_div(int size, int step) { return (size + step - 1) / step; }

float __uint_as_float(uint32 bits) { return std::bit_cast<float>(bits); }
uint32 __float_as_uint(float value) { return std::bit_cast<uint32>(value); }
int __ffs(uint32 bits) { return std::countr_zero(bits) + 1; }
int __clzll(uint64 bits) { return std::countl_zero(bits); }
float minimum(float a, float b) { return a > b ? b : a; }
float quick_exp(float x) { return std::exp(x); }
float widen(float value) { return value; }
float widen(bfloat16 value) { return __uint_as_float(value.bits << 16); }
template <class Number> Number narrow(float value) {
    uint32 bits = __float_as_uint(value);
    if constexpr (same_type<Number, float>) return value;
    else return {(unsigned short)(value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}
template <class Number> Number atomicAdd(Number* place, Number more) { return (*place += more) - more; }
void await_earlier_kernel() {}
void start_next_kernel() {}

struct Barrier { int arrived = 0, round = 0; };
struct Block { Barrier barrier, warps[32]; uint32 words[2][BLOCK]; alignas(16) char shared[1 << 17]; };
struct Thread { ucontext_t context; Barrier* awaited; int round; bool is_done; };

struct { int x; } threadIdx, blockIdx;
std::vector<Block> blocks;  // of one cluster
Barrier cluster;
ucontext_t scheduler;
Thread* running;
Block& own_block() { return blocks[blockIdx.x % blocks.size()]; }
int uniform(int value) { return value; }
int own_warp() { return threadIdx.x / 32; }

void wait_at(Barrier& barrier, int threads) {
    running->awaited = &barrier, running->round = barrier.round;
    if (++barrier.arrived == threads) barrier.arrived = 0, ++barrier.round;
    swapcontext(&running->context, &scheduler);
}
void __syncthreads() { wait_at(own_block().barrier, BLOCK); }
void meet_cluster() { wait_at(cluster, BLOCK * blocks.size()); }

const uint32* share_in_warp(uint32 word) {
    Barrier& warp = own_block().warps[threadIdx.x / 32];
    uint32* words = own_block().words[warp.round % 2];
    words[threadIdx.x] = word;
    wait_at(warp, 32);
    return words + threadIdx.x / 32 * 32;
}
template <class Word> Word __shfl_xor_sync(uint32, Word word, int apart) {
    return std::bit_cast<Word>(share_in_warp(std::bit_cast<uint32>(word))[threadIdx.x % 32 ^ apart]);
}
uint32 __shfl_up_sync(uint32, uint32 word, int apart) {
    return share_in_warp(word)[max(threadIdx.x % 32 - apart, 0)];
}
uint32 __reduce_add_sync(uint32, uint32 word) {
    const uint32* words = share_in_warp(word);
    return word = 0, std::for_each_n(words, 32, [&](uint32 each) { word += each; }), word;
}
int __syncthreads_count(bool is_set) {
    __syncthreads();
    own_block().words[0][threadIdx.x] = is_set;
    __syncthreads();
    int count = std::count(own_block().words[0], own_block().words[0] + BLOCK, 1);
    __syncthreads();
    return count;
}

template <class Shared> Shared& shared_memory() { return *(Shared*)own_block().shared; }
template <class Shared> Shared* in_block(Shared* place, int block) {
    return (Shared*)((char*)place - own_block().shared + blocks.at(block).shared);
}

std::function<void()> kernel;

// Gives false for a deadlock.
bool emulate(int grid, int cluster_size) {
    constexpr int STACK = 1 << 15;
    std::vector<Thread> threads(BLOCK * cluster_size);
    static char stacks[8 * BLOCK][STACK];
    for (int first = 0; first < grid; first += cluster_size) {
        blocks.assign(cluster_size, {});
        for (Block& block : blocks) memset(block.shared, 0xff, sizeof block.shared);
        for (Thread& thread : threads) {
            thread = {};
            getcontext(&thread.context);
            thread.context.uc_stack = {stacks[&thread - threads.data()], 0, STACK};
            thread.context.uc_link = &scheduler;
            makecontext(&thread.context, [] { kernel(), running->is_done = true; }, 0);
        }
        // A warp runs as far as it can before the next one starts.
        for (bool moved = true; std::exchange(moved, false);)
            for (int warp = 0; warp < threads.size(); warp += 32)
                for (bool again = true; std::exchange(again, false);)
                    for (int n = warp; n < warp + 32; ++n) {
                        running = &threads[n];
                        if (running->is_done) continue;
                        if (running->awaited && running->awaited->round == running->round) continue;
                        threadIdx.x = n % BLOCK, blockIdx.x = first + n / BLOCK, moved = again = true;
                        swapcontext(&scheduler, &running->context);
                    }
        for (Thread& thread : threads)
            if (!thread.is_done) return false;
    }
    return true;
}
