// Inverse compositional Lucas-Kanade with an affine warp: Baker and Matthews, "Lucas-Kanade 20 Years On", 2004.
#include <array>
#include <vector>

#include "kernels/image/image.h"
#include "kernels/simd/threads.h"
#include "kernels/simd/vec.h"

namespace gmmhm::GMMHM_ISA {
namespace {

constexpr int kParameterCount = 6;
constexpr float kMaxStep = 0.2f;
using Parameters = std::array<float, kParameterCount>;

// Bilinear interpolation at coordinates in [-1, 1]. The border is repeated, and NaN reads the first pixel.
GMMHM_INLINE FloatVector sample_image(const float* image_ptr, int side, FloatVector x, FloatVector y) {
  const auto split = [side](FloatVector coordinate, IntVector& index) {
    const FloatVector position = min(max((coordinate + 1) * (0.5f * side) - 0.5f, splat(0)), splat(side - 1));
    index = __builtin_convertvector(min(position, splat(side - 2)), IntVector);
    return position - convert_to_float(index);
  };
  IntVector column, row;
  const FloatVector right = split(x, column), down = split(y, row);
  const IntVector offsets = row * side + column;
  const auto interpolate_row = [&](const float* row_ptr) {
    FloatVector left_values{}, right_values{};
    GMMHM_UNROLL
    for (int lane = 0; lane < kLaneCount; ++lane) {
      left_values[lane] = row_ptr[offsets[lane]];
      right_values[lane] = row_ptr[offsets[lane] + 1];
    }
    return left_values + right * (right_values - left_values);
  };
  const FloatVector top = interpolate_row(image_ptr);
  return top + down * (interpolate_row(image_ptr + side) - top);
}

// One pair of images. The derivatives of the first, and their Hessian, serve every warp and iteration.
class PairAligner {
 public:
  explicit PairAligner(int side) : side_(side), size_(side * side), planes_(size_t(2 + kParameterCount) * size_) {
    for (int pixel = 0; pixel < size_; ++pixel) {
      planes_[pixel] = float(2 * (pixel % side) + 1) / side - 1;
      planes_[size_ + pixel] = float(2 * (pixel / side) + 1) / side - 1;
    }
  }

  void set_images(const float* first_ptr, const float* second_ptr, float damping) {
    first_ptr_ = first_ptr, second_ptr_ = second_ptr;
    compute_jacobians();
    for (int i = 0; i < kParameterCount; ++i) {
      for (int j = 0; j <= i; ++j) {
        FloatVector sums{};
        for (int pixel = 0; pixel < size_; pixel += kLaneCount) {
          sums += load(get_jacobian(i) + pixel) * load(get_jacobian(j) + pixel);
        }
        double value = reduce_add(sums) + (i == j) * damping * size_;
        for (int k = 0; k < j; ++k) value -= cholesky_[i][k] * cholesky_[j][k];
        cholesky_[i][j] = i == j ? std::sqrt(value) : value / cholesky_[j][j];
      }
    }
  }

  // One Gauss-Newton step. `warp_ptr` [2, 3] is composed with its inverse, to first order.
  void update_warp(float* warp_ptr) const {
    FloatVector sums[kParameterCount] = {};
    visit_pixels(warp_ptr, [&](int pixel, FloatVector first, FloatVector second, FloatVector) {
      GMMHM_UNROLL
      for (int i = 0; i < kParameterCount; ++i) sums[i] += (second - first) * load(get_jacobian(i) + pixel);
    });
    Parameters step;
    for (int i = 0; i < kParameterCount; ++i) step[i] = reduce_add(sums[i]);
    solve_hessian(step);
    for (float& value : step) value = value < -kMaxStep ? -kMaxStep : value > kMaxStep ? kMaxStep : value;
    for (float* row_ptr : {warp_ptr, warp_ptr + 3}) {
      const float x_factor = row_ptr[0], y_factor = row_ptr[1];
      for (int i = 0; i < 3; ++i) row_ptr[i] -= x_factor * step[i] + y_factor * step[3 + i];
    }
  }

  void compare_images(const float* warp_ptr, float& correlation, float& overlap) const {
    FloatVector products{}, first_squares{}, second_squares{}, counts{};
    visit_pixels(warp_ptr, [&](int, FloatVector first, FloatVector second, FloatVector mask) {
      products += first * second, first_squares += first * first, second_squares += second * second, counts += mask;
    });
    correlation = reduce_add(products) / std::sqrt(reduce_add(first_squares) * reduce_add(second_squares) + 1e-16f);
    overlap = reduce_add(counts) / size_;
  }

 private:
  const float* get_jacobian(int parameter) const { return &planes_[size_t(2 + parameter) * size_]; }

  // Central differences, one-sided at the border, times (x, y, 1).
  void compute_jacobians() {
    for (int axis = 0; axis < 2; ++axis) {
      float* const jacobian_ptr = &planes_[size_t(2 + 3 * axis) * size_];
      const int stride = axis ? side_ : 1;
      for (int row = 0, pixel = 0; row < side_; ++row) {
        for (int column = 0; column < side_; ++column, ++pixel) {
          const int index = axis ? row : column, before = index > 0, after = index < side_ - 1;
          const float difference = first_ptr_[pixel + after * stride] - first_ptr_[pixel - before * stride];
          const float gradient = difference * side_ * (before && after ? 0.25f : 0.5f);
          jacobian_ptr[pixel] = gradient * planes_[pixel];
          jacobian_ptr[size_ + pixel] = gradient * planes_[size_ + pixel];
          jacobian_ptr[2 * size_ + pixel] = gradient;
        }
      }
    }
  }

  void solve_hessian(Parameters& values) const {
    for (int i = 0; i < kParameterCount; ++i) {
      for (int k = 0; k < i; ++k) values[i] -= cholesky_[i][k] * values[k];
      values[i] /= cholesky_[i][i];
    }
    for (int i = kParameterCount - 1; i >= 0; --i) {
      for (int k = i + 1; k < kParameterCount; ++k) values[i] -= cholesky_[k][i] * values[k];
      values[i] /= cholesky_[i][i];
    }
  }

  // Calls visit(pixel, first, second, mask) with the warped second image. Both are 0 where they do not overlap.
  template <class Visitor>
  GMMHM_INLINE void visit_pixels(const float* warp_ptr, Visitor visit) const {
    for (int pixel = 0; pixel < size_; pixel += kLaneCount) {
      const FloatVector u = load(&planes_[pixel]), v = load(&planes_[size_ + pixel]);
      const FloatVector x = warp_ptr[0] * u + warp_ptr[1] * v + warp_ptr[2];
      const FloatVector y = warp_ptr[3] * u + warp_ptr[4] * v + warp_ptr[5];
      const FloatVector mask = max(abs(x), abs(y)) < 1 - 0.5f / side_ ? splat(1) : splat(0);
      visit(pixel, mask * load(first_ptr_ + pixel), mask * sample_image(second_ptr_, side_, x, y), mask);
    }
  }

  int side_, size_;
  std::vector<float> planes_;  // x, y, then the Jacobian of each parameter
  const float *first_ptr_ = nullptr, *second_ptr_ = nullptr;
  double cholesky_[kParameterCount][kParameterCount] = {};
};

}  // namespace
}  // namespace gmmhm::GMMHM_ISA

namespace gmmhm::image {

template <Isa>
void align_images(const AlignArguments& args) {
  using namespace GMMHM_ISA;
  std::vector<PairAligner> aligners(args.thread_count, PairAligner(args.side));
  parallel_for(args.pair_count, args.thread_count, [&](int64_t pair, int thread_index) {
    PairAligner& aligner = aligners[thread_index];
    const int64_t offset = pair * args.side * args.side;
    aligner.set_images(args.first_ptr + offset, args.second_ptr + offset, args.damping);
    for (int64_t index = pair * args.warp_count; index < (pair + 1) * args.warp_count; ++index) {
      float* const warp_ptr = args.warps_ptr + index * kParameterCount;
      for (int iteration = 0; iteration < args.iteration_count; ++iteration) aligner.update_warp(warp_ptr);
      aligner.compare_images(warp_ptr, args.correlations_ptr[index], args.overlaps_ptr[index]);
    }
  });
}

template void align_images<kIsa>(const AlignArguments&);

}  // namespace gmmhm::image
