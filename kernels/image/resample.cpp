#include <algorithm>
#include <vector>

#include "kernels/image/image.h"
#include "kernels/simd/threads.h"

namespace gmmhm::GMMHM_ISA {
namespace {

using image::CropWindow;
using image::ResampleArguments;

using PixelVector = float __attribute__((vector_size(16)));  // three channels and one padding lane

// The taps of one output pixel's triangle filter: at most three, for a scale of up to 1.5.
struct FilterTaps {
  int first_index;
  float weights[3];
};

// Weights are normalised over the pixels inside the crop, as in Pillow.
FilterTaps compute_filter_taps(int output_index, int input_size, int output_size) {
  const float scale = float(input_size) / output_size, radius = std::max(scale, 1.0f);
  const float centre = (output_index + 0.5f) * scale;
  FilterTaps taps{int(std::max(centre - radius + 0.5f, 0.0f)), {}};
  float weight_sum = 0;
  for (int k = 0; k < 3 && taps.first_index + k < input_size; ++k) {
    weight_sum += taps.weights[k] = std::max(radius - std::abs(taps.first_index + k + 0.5f - centre), 0.0f);
  }
  for (float& weight : taps.weights) weight /= weight_sum;
  return taps;
}

template <int kChannels>
GMMHM_INLINE PixelVector load_pixel(const float* source_ptr) {
  if (kChannels == 1) return *source_ptr - PixelVector{};
  PixelVector pixel;
  std::memcpy(&pixel, source_ptr, sizeof pixel);
  return pixel;
}

// Separable filter: a vectorised vertical pass over three source rows, then a horizontal pass.
template <int kChannels>
void resample_image(const ResampleArguments& args, const CropWindow& window, FilterTaps* column_taps_ptr,
                    float* __restrict row_ptr, float* __restrict output_ptr) {
  const int output_size = args.output_size, height = window.height, row_sample_count = window.width * kChannels;
  const PixelVector gain{args.gain_ptr[0], args.gain_ptr[1], args.gain_ptr[2]},
      bias{args.bias_ptr[0], args.bias_ptr[1], args.bias_ptr[2]};
  for (int x = 0; x < output_size; ++x) {
    column_taps_ptr[x] = compute_filter_taps(window.flip ? output_size - 1 - x : x, window.width, output_size);
  }
  const auto filter_horizontally = [&](const FilterTaps& taps) {
    const float* source_ptr = row_ptr + taps.first_index * kChannels;
    const PixelVector intensity = taps.weights[0] * load_pixel<kChannels>(source_ptr) +
                                  taps.weights[1] * load_pixel<kChannels>(source_ptr + kChannels) +
                                  taps.weights[2] * load_pixel<kChannels>(source_ptr + 2 * kChannels);
    return intensity * gain + bias;
  };
  for (int y = 0; y < output_size; ++y, output_ptr += 3 * output_size) {
    const FilterTaps taps = compute_filter_taps(y, height, output_size);
    const auto get_source_row = [&](int k) {
      return args.pixels_ptr + window.byte_offset + std::min(taps.first_index + k, height - 1) * window.pitch;
    };
    const uint8_t *row0_ptr = get_source_row(0), *row1_ptr = get_source_row(1), *row2_ptr = get_source_row(2);
    for (int i = 0; i < row_sample_count; ++i) {
      row_ptr[i] = taps.weights[0] * row0_ptr[i] + taps.weights[1] * row1_ptr[i] + taps.weights[2] * row2_ptr[i];
    }
    for (int x = 0; x < output_size - 1; ++x) {
      const PixelVector pixel = filter_horizontally(column_taps_ptr[x]);
      std::memcpy(output_ptr + 3 * x, &pixel, sizeof pixel);  // the next pixel overwrites the padding lane
    }
    const PixelVector last_pixel = filter_horizontally(column_taps_ptr[output_size - 1]);
    std::memcpy(output_ptr + 3 * (output_size - 1), &last_pixel, 3 * sizeof(float));
  }
}

}  // namespace
}  // namespace gmmhm::GMMHM_ISA

namespace gmmhm::image {

template <Isa>
void resample(const ResampleArguments& args) {
  using namespace GMMHM_ISA;
  // Zero-weight taps read up to three pixels past the end of a row, where the buffer holds finite values.
  const int64_t output_size = args.output_size, row_buffer_size = 3 * (output_size * 3 / 2 + 3) + 16;
  std::vector<FilterTaps> column_taps(args.thread_count * output_size);
  std::vector<float> row_buffers(args.thread_count * row_buffer_size);
  parallel_for(args.window_count, args.thread_count, [&](int64_t window_index, int thread_index) {
    const CropWindow& window = args.windows_ptr[window_index];
    (window.channel_count == 1 ? resample_image<1>
                               : resample_image<3>)(args, window, &column_taps[thread_index * output_size],
                                                    &row_buffers[thread_index * row_buffer_size],
                                                    args.output_ptr + window_index * output_size * output_size * 3);
  });
}

template void resample<kIsa>(const ResampleArguments&);

}  // namespace gmmhm::image
