// Thread parallelism for the kernels. OpenMP shares torch's thread pool, so a parallel region creates no threads.
#pragma once

#include <cstdint>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "kernels/simd/vec.h"

namespace gmmhm::GMMHM_ISA {

// Sets flush-to-zero and denormals-are-zero on this thread until destruction. Otherwise each denormal costs about 100
// cycles on x86.
class ScopedFlushDenormals {
#ifdef __x86_64__
  const unsigned saved_csr_ = _mm_getcsr();

 public:
  ScopedFlushDenormals() { _mm_setcsr(saved_csr_ | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON); }
  ~ScopedFlushDenormals() { _mm_setcsr(saved_csr_); }
#endif
};

// Calls body(thread_index, team_size) on each thread of an OpenMP team of at most `thread_count`. `body` must not
// throw.
template <class Body>
void run_parallel([[maybe_unused]] int thread_count, Body body) {
#ifdef _OPENMP
  if (thread_count > 1) {
#pragma omp parallel num_threads(thread_count)
    {
      [[maybe_unused]] const ScopedFlushDenormals flush_denormals;
      body(omp_get_thread_num(), omp_get_num_threads());
    }
    return;
  }
#endif
  [[maybe_unused]] const ScopedFlushDenormals flush_denormals;
  body(0, 1);
}

// Synchronises all threads of the enclosing `run_parallel`.
inline void wait_at_barrier([[maybe_unused]] int team_size) {
#ifdef _OPENMP
  if (team_size > 1) {
#pragma omp barrier
  }
#endif
}

// Calls body(task_index, thread_index) for each task_index in [0, task_count), with dynamic scheduling.
template <class Body>
void parallel_for(int64_t task_count, int thread_count, Body body) {
  std::atomic<int64_t> next_task{0};
  run_parallel(task_count > 1 ? thread_count : 1, [&](int thread_index, int) {
    for (int64_t task_index; (task_index = next_task.fetch_add(1, std::memory_order_relaxed)) < task_count;) {
      body(task_index, thread_index);
    }
  });
}

}  // namespace gmmhm::GMMHM_ISA
