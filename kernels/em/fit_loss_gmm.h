// Two-component Gaussian mixture EM on groups of losses: arguments and entry points of the CPU and CUDA kernels.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/simd/isa.h"

namespace gmmhm::em {

struct KernelArguments {
  const float* losses_ptr;    // [N]
  const int64_t* groups_ptr;  // [N]; null assigns every loss to group 0
  const float* init_ptr;      // [3, G, 2]: weights, means, variances; null initialises from each group's moments
  int32_t loss_count;         // N
  int32_t n_groups;           // G
  int32_t max_iter;
  float tol;
  float reg_covar;

  float* weights_ptr;     // [G, 2]
  float* means_ptr;       // [G, 2]
  float* variances_ptr;   // [G, 2]
  float* clean_prob_ptr;  // [N]
  int32_t* n_iter_ptr;    // [G]
  int32_t* status_ptr;    // [G]
};

// Results are bit-identical for any thread_count. Throws std::invalid_argument for a group id out of range.
template <Isa>
void fit_loss_gmm(const KernelArguments& args, int thread_count);

size_t get_cuda_workspace_bytes(int32_t loss_count, int32_t n_groups, bool has_groups);

// Makes `device` current and enqueues one kernel on `stream`. The workspace must be 16-byte aligned and may be
// uninitialised. Throws std::runtime_error if the launch fails. A group id out of range triggers a device-side
// assertion.
void fit_loss_gmm_cuda(const KernelArguments& args, void* workspace_ptr, int device, void* stream);

}  // namespace gmmhm::em
