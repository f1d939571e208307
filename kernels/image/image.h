// CPU kernels for the hot loops of the input pipeline.
#pragma once

#include <cstdint>

#include "kernels/simd/isa.h"

namespace gmmhm::image {

// A crop of a cached image with 1 or 3 interleaved channels. `pitch` is the row stride in bytes.
struct CropWindow {
  int64_t byte_offset, pitch, channel_count, height, width, flip;
};

struct ResampleArguments {
  const uint8_t* pixels_ptr;
  const CropWindow* windows_ptr;  // [window_count]; height and width are at most 1.5 × output_size
  int64_t window_count;
  int output_size;
  const float* gain_ptr;  // [3]
  const float* bias_ptr;  // [3]
  float* output_ptr;      // [window_count, output_size, output_size, 3]
  int thread_count;
};

// Crop, antialiased bilinear resize, flip and normalisation.
template <Isa>
void resample(const ResampleArguments& args);

struct DownsampleArguments {
  const uint8_t* pixels_ptr;  // [height, width, channel_count]
  int64_t height, width, channel_count;
  double extent_y, extent_x;  // valid size in pixels; fractional for a JPEG decoded at reduced scale
  uint8_t* output_ptr;        // [output_height, output_width, channel_count]
  int64_t output_height, output_width;
};

// Box filter: each output pixel is the mean over the exact source area that it covers.
template <Isa>
void downsample_area(const DownsampleArguments& args);

struct AlignArguments {
  const float* first_ptr;   // [pair_count, side, side]
  const float* second_ptr;  // the same shape
  int64_t pair_count, warp_count;
  int side;  // a multiple of 4, so that whole vectors cover an image
  int iteration_count;
  float damping;            // on the Hessian's diagonal, per pixel
  float* warps_ptr;         // [pair_count, warp_count, 2, 3], updated in place
  float* correlations_ptr;  // [pair_count, warp_count]: the cosine of the images where they overlap
  float* overlaps_ptr;      // the same shape: the fraction of the first image that the second covers
  int thread_count;
};

// Refines affine warps from the first image's coordinates, which span [-1, 1], to the second's.
template <Isa>
void align_images(const AlignArguments& args);

}  // namespace gmmhm::image
