// Backward pass of the one-pass ops. It is memory-bound, so it is compiled for the baseline ISA only.
#include "kernels/mc/monte_carlo.h"

namespace gmmhm::mc {

void apply_jacobian(const float* jacobian_ptr, const float* upstream_ptr, int64_t entry_count,
                    int64_t entries_per_upstream, int64_t rank, [[maybe_unused]] int thread_count, float* grad_loc_ptr,
                    float* grad_diag_ptr, float* grad_factors_ptr) {
  const auto apply_range = [=](int64_t begin, int64_t end) {
    const float* scale_ptr = upstream_ptr + begin / entries_per_upstream;
    for (int64_t entry = begin, remaining = entries_per_upstream - begin % entries_per_upstream; entry < end;
         ++entry, --remaining) {
      if (remaining == 0) ++scale_ptr, remaining = entries_per_upstream;
      const float *row_ptr = jacobian_ptr + entry * (2 + rank), scale = *scale_ptr;
      grad_loc_ptr[entry] = scale * row_ptr[0];
      grad_diag_ptr[entry] = scale * row_ptr[1];
      for (int64_t r = 0; r < rank; ++r) grad_factors_ptr[entry * rank + r] = scale * row_ptr[2 + r];
    }
  };
#ifdef _OPENMP
  if (thread_count > 1 && entry_count * (2 + rank) > 1 << 15) {
#pragma omp parallel for num_threads(thread_count)
    for (int i = 0; i < thread_count; ++i) {
      apply_range(entry_count * i / thread_count, entry_count * (i + 1) / thread_count);
    }
    return;
  }
#endif
  apply_range(0, entry_count);
}

}  // namespace gmmhm::mc
