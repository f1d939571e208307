// The subset of the CUDA runtime that kernels/em/cuda.cu needs, emulated on a CPU. Each block is an OS thread, so
// blocks run concurrently. Each CUDA thread is a coroutine that runs until its next barrier. This detects logic errors,
// but does not emulate the GPU's memory model.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static thread_local

struct Dimension {
  unsigned x;
};
inline thread_local Dimension threadIdx, blockIdx;
inline Dimension gridDim, blockDim;
using std::max;
using std::min;

namespace emulator {

constexpr int kMaxThreads = 1024;
constexpr size_t kStackBytes = 32 << 10;

struct Barrier {
  unsigned arrival_count = 0;
};

struct BlockState {
  ucontext_t scheduler_context, thread_contexts[kMaxThreads];
  const Barrier* awaited_barriers[kMaxThreads] = {};
  unsigned release_counts[kMaxThreads] = {};
  bool finished[kMaxThreads] = {};
  Barrier block_barrier, warp_barriers[kMaxThreads / 32];
  unsigned exchange_buffers[2][kMaxThreads];
};

inline thread_local BlockState* block;
inline std::function<void()> kernel;
inline std::atomic<unsigned> grid_arrival_count;

inline void wait_at_barrier(Barrier& barrier, unsigned thread_count) {
  block->awaited_barriers[threadIdx.x] = &barrier;
  block->release_counts[threadIdx.x] = (barrier.arrival_count++ / thread_count + 1) * thread_count;
  swapcontext(&block->thread_contexts[threadIdx.x], &block->scheduler_context);
}

// Returns the `value` of all 32 lanes. Double-buffered: the second following exchange overwrites it.
inline const unsigned* exchange_in_warp(unsigned value) {
  Barrier& warp_barrier = block->warp_barriers[threadIdx.x / 32];
  unsigned* buffer_ptr = block->exchange_buffers[warp_barrier.arrival_count / 32 % 2];
  buffer_ptr[threadIdx.x] = value;
  wait_at_barrier(warp_barrier, 32);
  return buffer_ptr + threadIdx.x / 32 * 32;
}

inline void run_block(unsigned block_index) {
  const auto state = std::make_unique<BlockState>();
  const std::unique_ptr<char[]> stacks(new char[blockDim.x * kStackBytes]);
  block = state.get();
  blockIdx.x = block_index;
  for (unsigned t = 0; t < blockDim.x; ++t) {
    ucontext_t& thread = block->thread_contexts[t];
    getcontext(&thread);
    thread.uc_stack = {&stacks[t * kStackBytes], 0, kStackBytes};
    thread.uc_link = &block->scheduler_context;
    makecontext(&thread, [] { kernel(), block->finished[threadIdx.x] = true; }, 0);
  }
  // The scheduling order is reversed on every round, so a missing barrier is detected in either direction.
  for (bool ascending = false; std::count(block->finished, block->finished + blockDim.x, false);
       ascending = !ascending) {
    for (unsigned i = 0; i < blockDim.x; ++i) {
      const unsigned t = threadIdx.x = ascending ? i : blockDim.x - 1 - i;
      const bool is_blocked =
          block->awaited_barriers[t] && block->awaited_barriers[t]->arrival_count < block->release_counts[t];
      if (!block->finished[t] && !is_blocked) swapcontext(&block->scheduler_context, &block->thread_contexts[t]);
    }
  }
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait_at_barrier(emulator::block->block_barrier, blockDim.x); }
inline void __syncwarp() { emulator::exchange_in_warp(0); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline void atomicAdd(unsigned* address_ptr, unsigned x) { *address_ptr += x; }

inline unsigned __float_as_uint(float x) {
  unsigned bits;
  std::memcpy(&bits, &x, sizeof x);
  return bits;
}

inline float __uint_as_float(unsigned bits) {
  float x;
  std::memcpy(&x, &bits, sizeof x);
  return x;
}

inline float __shfl_xor_sync(unsigned, float x, int distance) {
  return __uint_as_float(emulator::exchange_in_warp(__float_as_uint(x))[threadIdx.x % 32 ^ distance]);
}

inline unsigned __match_any_sync(unsigned, unsigned x) {
  const unsigned* lane_values_ptr = emulator::exchange_in_warp(x);
  unsigned peer_mask = 0;
  for (int lane = 0; lane < 32; ++lane) peer_mask |= unsigned(lane_values_ptr[lane] == x) << lane;
  return peer_mask;
}

inline bool __all_sync(unsigned mask, bool x) {
  const bool all_true = __match_any_sync(mask, x) == mask && x;
  if (!all_true && threadIdx.x % 32 == 0) std::this_thread::yield();  // the warp is polling another block
  return all_true;
}

using cudaError_t = int;
using cudaStream_t = void*;
enum { cudaSuccess, cudaDevAttrMultiProcessorCount };

inline const char* cudaGetErrorString(cudaError_t) { return "no error"; }
inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }

// Emulated device n has n multiprocessors.
inline cudaError_t cudaDeviceGetAttribute(int* multiprocessor_count_ptr, int, int device) {
  *multiprocessor_count_ptr = device;
  return cudaSuccess;
}

// A kernel's address carries no signature, so the file that includes the kernel defines this call.
void call_kernel(const void* kernel, void** arguments);

inline cudaError_t cudaLaunchCooperativeKernel(const void* kernel, unsigned block_count, unsigned threads_per_block,
                                               void** arguments, size_t, cudaStream_t) {
  gridDim.x = block_count, blockDim.x = threads_per_block;
  emulator::grid_arrival_count = 0;
  emulator::kernel = [=] { call_kernel(kernel, arguments); };
  std::vector<std::thread> block_threads;
  for (unsigned block_index = 0; block_index < block_count; ++block_index)
    block_threads.emplace_back(emulator::run_block, block_index);
  for (std::thread& block : block_threads) block.join();
  return cudaSuccess;
}
