#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/image/image.h"
#include "kernels/simd/vec.h"

namespace gmmhm::GMMHM_ISA {
namespace {

// The source interval that one output pixel covers along one axis, and the weight of each source pixel in it.
struct SourceInterval {
  double begin, end;
  int64_t first_index, last_index;

  SourceInterval(int64_t output_index, double scale, int64_t input_size)
      : begin(output_index * scale),
        end(begin + scale),
        first_index(begin),
        last_index(std::min<int64_t>(std::ceil(end), input_size) - 1) {}

  float get_weight(int64_t input_index) const {
    return std::max(std::min<double>(input_index + 1, end) - std::max<double>(input_index, begin), 0.0) / (end - begin);
  }
};

}  // namespace
}  // namespace gmmhm::GMMHM_ISA

namespace gmmhm::image {

// The vertical pass runs first: it vectorises, and leaves fewer rows for the horizontal pass.
template <Isa>
void downsample_area(const DownsampleArguments& args) {
  using namespace GMMHM_ISA;
  constexpr int BLOCK_TAPS = 3;  // taps per horizontal pass; most images need one pass
  const int64_t channel_count = args.channel_count, pitch = args.width * channel_count,
                row_sample_count = args.output_width * channel_count;
  const double scale_x = args.extent_x / args.output_width, scale_y = args.extent_y / args.output_height;
  const int64_t tap_count = (int64_t(std::ceil(scale_x)) + BLOCK_TAPS) / BLOCK_TAPS * BLOCK_TAPS;
  std::vector<int64_t> first_indices(row_sample_count);
  std::vector<float> tap_weights(tap_count * row_sample_count), row_buffer(pitch + tap_count * channel_count),
      sums(row_sample_count);
  for (int64_t i = 0; i < row_sample_count; ++i) {
    const SourceInterval interval(i / channel_count, scale_x, args.width);
    first_indices[i] = interval.first_index * channel_count + i % channel_count;
    for (int64_t tap = 0; tap < tap_count; ++tap) {
      tap_weights[tap * row_sample_count + i] = interval.get_weight(interval.first_index + tap);
    }
  }
  for (int64_t y = 0; y < args.output_height; ++y) {
    const SourceInterval interval(y, scale_y, args.height);
    std::fill(row_buffer.begin(), row_buffer.end(), 0.0f);
    for (int64_t row = interval.first_index; row <= interval.last_index; ++row) {
      const uint8_t* source_ptr = args.pixels_ptr + row * pitch;
      const float weight = interval.get_weight(row);
      for (int64_t i = 0; i < pitch; ++i) row_buffer[i] += weight * source_ptr[i];
    }
    std::fill(sums.begin(), sums.end(), 0.5f);
    for (int64_t tap = 0; tap < tap_count; tap += BLOCK_TAPS) {
      for (int64_t i = 0; i < row_sample_count; ++i) {
        float sum = sums[i];
        for (int k = 0; k < BLOCK_TAPS; ++k) {
          sum +=
              tap_weights[(tap + k) * row_sample_count + i] * row_buffer[first_indices[i] + (tap + k) * channel_count];
        }
        sums[i] = sum;
      }
    }
    std::transform(sums.begin(), sums.end(), args.output_ptr + y * row_sample_count,
                   [](float sum) { return std::min(int(sum), 255); });
  }
}

template void downsample_area<kIsa>(const DownsampleArguments&);

}  // namespace gmmhm::image
