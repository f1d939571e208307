#pragma once

#include <cuda_runtime.h>

namespace cooperative_groups {

struct this_grid {
  void sync() const {
    __syncthreads();
    if (threadIdx.x == 0) {
      const unsigned release_count = (emulator::grid_arrival_count++ / gridDim.x + 1) * gridDim.x;
      while (emulator::grid_arrival_count < release_count) std::this_thread::yield();
    }
    __syncthreads();
  }
};

}  // namespace cooperative_groups
