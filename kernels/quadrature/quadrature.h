// Elementwise mean sigmoid by quadrature. docs/quadrature.md derives the rule.
#pragma once

#include <cstdint>

#include "kernels/simd/isa.h"

namespace gmmhm::quadrature {

struct KernelArguments {
  const float* loc_ptr;      // [entry_count]
  const float* diag_ptr;     // [entry_count]
  const float* factors_ptr;  // [entry_count, rank]
  int64_t entry_count;
  int64_t rank;
  float temperature;

  const float* target_ptr;  // [entry_count] for binary cross-entropy values, or null for logits
  const float* weight_ptr;  // [entry_count] or null; weight 0 gives zero outputs for any input
  float reduction_scale;    // multiplies every weight

  float* values_ptr;    // [entry_count] or null
  float* jacobian_ptr;  // [entry_count, 2 + rank] or null: derivatives with respect to loc, diag and factors
};

// Returns the sum of the values. The result is bit-identical for any thread_count.
template <Isa>
double run_quadrature(const KernelArguments& args, int thread_count);

}  // namespace gmmhm::quadrature
