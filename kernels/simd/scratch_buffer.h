// Uninitialised scratch memory. Allocate it outside parallel regions, where std::bad_alloc can propagate.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <memory>
#include <new>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "kernels/simd/vec.h"

namespace gmmhm::GMMHM_ISA {

template <class T>
class ScratchBuffer {
 public:
  // Rounds up to whole cache lines to avoid false sharing. A large buffer requests huge pages: at 22,000 classes, the
  // page faults of regular pages cost as much as 500 samples.
  explicit ScratchBuffer(int64_t element_count) {
    constexpr size_t kCacheLineBytes = 64, kHugePageBytes = 2 << 20;
    const size_t alignment = element_count * sizeof(T) >= kHugePageBytes ? kHugePageBytes : kCacheLineBytes,
                 byte_count = (std::max<size_t>(element_count * sizeof(T), 1) + alignment - 1) / alignment * alignment;
    data_.reset(static_cast<T*>(std::aligned_alloc(alignment, byte_count)));
    if (!data_) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    if (alignment == kHugePageBytes) madvise(data_.get(), byte_count, MADV_HUGEPAGE);
#endif
  }

  operator T*() const { return data_.get(); }

 private:
  struct FreeDeleter {
    void operator()(T* data_ptr) const { std::free(data_ptr); }
  };
  std::unique_ptr<T, FreeDeleter> data_;
};

}  // namespace gmmhm::GMMHM_ISA
