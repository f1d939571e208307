// Applies a function of math.h to an array, so that tests can measure its accuracy.
#pragma once

#include <cstdint>

#include "kernels/simd/isa.h"

namespace gmmhm {

enum class VectorFunction { exp2, log2 };

template <Isa>
void apply_elementwise(VectorFunction function, const float* input_ptr, float* output_ptr, int64_t size);

}  // namespace gmmhm
