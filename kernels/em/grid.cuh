// Launch geometry, loop helpers and workspace layout of the CUDA EM kernel.
#pragma once

#include <cooperative_groups.h>

#include <cstdint>

#include "kernels/em/mixture.h"

namespace gmmhm::em {

constexpr int kWarpSize = 32;
constexpr int BLOCK_THREADS = 512;
constexpr int kWarpsPerBlock = BLOCK_THREADS / kWarpSize;
constexpr int kMaxBlocks = 192;  // also at most one per multiprocessor, so all blocks are co-resident
constexpr unsigned kFullWarpMask = 0xFFFFFFFF;
constexpr int kRadixBits = 8;
constexpr int kRadixSize = 1 << kRadixBits;

// Indices are unsigned: N < 2³¹, so an index one stride past N does not overflow.
__device__ inline unsigned get_lane_index() { return threadIdx.x % kWarpSize; }
__device__ inline unsigned get_warp_index() { return threadIdx.x / kWarpSize; }
__device__ inline unsigned get_global_thread_index() { return blockIdx.x * BLOCK_THREADS + threadIdx.x; }
__device__ inline unsigned get_global_thread_count() { return gridDim.x * BLOCK_THREADS; }
__host__ __device__ inline unsigned ceil_div(unsigned a, unsigned b) { return (a + b - 1) / b; }

__device__ inline void sync_grid() {
  if (gridDim.x == 1) return __syncthreads();
  cooperative_groups::this_grid().sync();
}

// Calls consume(i, load(i)) for i = begin, begin + stride, … below `end`, with four loads in flight. `#pragma unroll`
// does not achieve that: it leaves a bounds check between the unrolled iterations.
template <class Load, class Consume>
__device__ __forceinline__ void for_each_strided(unsigned begin, unsigned end, unsigned stride, Load load,
                                                 Consume consume) {
  unsigned i = begin;
  for (; i + 3 * stride < end; i += 4 * stride) {
    const decltype(load(i)) loaded[] = {load(i), load(i + stride), load(i + 2 * stride), load(i + 3 * stride)};
#pragma unroll
    for (int k = 0; k < 4; ++k) consume(i + k * stride, loaded[k]);
  }
#pragma unroll 1
  for (; i < end; i += stride) consume(i, load(i));
}

// Binary search, as std::partition_point: the first index in [0, size) where `predicate` is false, or `size`.
template <class Predicate>
__device__ unsigned find_partition_point(unsigned size, Predicate predicate) {
  unsigned low = 0;
  for (unsigned high = size; low < high;) {
    const unsigned middle = (low + high) / 2;
    if (predicate(middle)) {
      low = middle + 1;
    } else {
      high = middle;
    }
  }
  return low;
}

// A block's sum in the low 32 bits and its E-step number in the high 32 bits. One store writes both, so a reader that
// sees the expected step number needs no memory fence.
using TaggedSum = unsigned long long;
using ExchangeBuffers = TaggedSum[2][kTermCount][kMaxBlocks];

struct Workspace {
  ExchangeBuffers* exchange_ptr;
  ScoreModel* models_ptr;      // [G]
  unsigned* offsets_ptr;       // [G + 1]; this and the following arrays are empty unless has_groups
  unsigned* digit_counts_ptr;  // [kMaxBlocks, kRadixSize]
  unsigned* key_ptrs[2];       // [N]; the sorted output is in key_ptrs[0] and loss_ptrs[0]
  float* loss_ptrs[2];         // [N]
  int sort_pass_count;
  size_t byte_count;

  Workspace(void* base_ptr, int32_t loss_count, int32_t n_groups, bool has_groups)
      : sort_pass_count(has_groups), byte_count(0) {
    while (has_groups && uint64_t(n_groups - 1) >> (kRadixBits * sort_pass_count)) ++sort_pass_count;
    allocate_array(exchange_ptr, base_ptr, 1);
    allocate_array(models_ptr, base_ptr, n_groups);
    allocate_array(offsets_ptr, base_ptr, has_groups ? n_groups + size_t(1) : 0);
    allocate_array(digit_counts_ptr, base_ptr, has_groups ? kMaxBlocks * kRadixSize : 0);
    for (int buffer_index = 0; buffer_index < 2; ++buffer_index) {
      allocate_array(key_ptrs[buffer_index], base_ptr, sort_pass_count > buffer_index ? loss_count : 0);
      allocate_array(loss_ptrs[buffer_index], base_ptr, sort_pass_count > buffer_index ? loss_count : 0);
    }
  }

 private:
  template <class T>
  void allocate_array(T*& array_ptr, void* base_ptr, size_t size) {
    array_ptr = reinterpret_cast<T*>(reinterpret_cast<uintptr_t>(base_ptr) + byte_count);
    byte_count += (size * sizeof(T) + 15) / 16 * 16;
  }
};

}  // namespace gmmhm::em
