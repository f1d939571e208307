#include "kernels/simd/elementwise.h"

#include <algorithm>

#include "kernels/simd/math.h"

namespace gmmhm {

template <Isa>
void apply_elementwise(VectorFunction function, const float* input_ptr, float* output_ptr, int64_t size) {
  using namespace GMMHM_ISA;
  for (int64_t i = 0; i < size; i += kLaneCount) {
    const int lane_count = std::min<int64_t>(kLaneCount, size - i);
    const FloatVector values = load(input_ptr + i, lane_count);
    store(output_ptr + i, function == VectorFunction::exp2 ? exp2(values) : log2(values), lane_count);
  }
}

template void apply_elementwise<kIsa>(VectorFunction, const float*, float*, int64_t);

}  // namespace gmmhm
