// Bindings of kernels/image.
#include "kernels/image/image.h"

#include "csrc/buffers.h"

namespace gmmhm {
namespace {

constexpr int64_t kWindowFieldCount = sizeof(image::CropWindow) / sizeof(int64_t);

bool is_valid_window(const image::CropWindow& window, int64_t byte_count, int64_t output_size) {
  const auto in_range = [](int64_t value, int64_t minimum, int64_t maximum) {
    return minimum <= value && value <= maximum;
  };
  const int64_t max_side = output_size * 3 / 2;
  return (window.channel_count == 1 || window.channel_count == 3) && in_range(window.height, 1, max_side) &&
         in_range(window.width, 1, max_side) && in_range(window.byte_offset, 0, byte_count) &&
         in_range(window.pitch, 0, byte_count) &&
         window.byte_offset + (window.height - 1) * window.pitch + window.width * window.channel_count <= byte_count;
}

void resample(py::handle pixels, py::handle windows, py::handle gain, py::handle bias, py::handle output,
              int thread_count) {
  const BufferView pixels_view(pixels, "pixels"), windows_view(windows, "windows"), output_view(output, "output");
  const int64_t byte_count = pixels_view.get_extent(1, 0), window_count = windows_view.get_extent(2, 0);
  const int64_t output_size = output_view.get_extent(4, 1);
  const image::ResampleArguments args{pixels_view.get_data<const uint8_t>({byte_count}),
                                      reinterpret_cast<const image::CropWindow*>(
                                          windows_view.get_data<const int64_t>({window_count, kWindowFieldCount})),
                                      window_count,
                                      int(output_size),
                                      get_buffer<const float>(gain, "gain", {3}),
                                      get_buffer<const float>(bias, "bias", {3}),
                                      output_view.get_data<float>({window_count, output_size, output_size, 3}),
                                      validate_thread_count(thread_count)};
  for (int64_t i = 0; i < window_count; ++i) {
    if (!is_valid_window(args.windows_ptr[i], byte_count, output_size)) {
      throw py::value_error(py::str("window {} must lie within the {} bytes of pixels, and have 1 or 3 channels and "
                                    "sides from 1 to 1.5 times the output size {}")
                                .format(i, byte_count, output_size));
    }
  }
  const py::gil_scoped_release release_gil;
  dispatch_isa([&](auto isa) { image::resample<isa>(args); });
}

void downsample_area(py::handle pixels, double extent_y, double extent_x, py::handle output) {
  const BufferView pixels_view(pixels, "pixels"), output_view(output, "output");
  const int64_t height = pixels_view.get_extent(3, 0), width = pixels_view.get_extent(3, 1);
  const int64_t channel_count = pixels_view.get_extent(3, 2);
  const int64_t output_height = output_view.get_extent(3, 0), output_width = output_view.get_extent(3, 1);
  if (!(0 < extent_y && extent_y <= height && 0 < extent_x && extent_x <= width)) {
    throw py::value_error(
        py::str("the extents (extent_y={}, extent_x={}) must be positive and at most the size of pixels ({}, {})")
            .format(extent_y, extent_x, height, width));
  }
  if (!output_height || !output_width) throw py::value_error("output must not be empty");
  const uint8_t* pixels_ptr = pixels_view.get_data<const uint8_t>({height, width, channel_count});
  uint8_t* output_ptr = output_view.get_data<uint8_t>({output_height, output_width, channel_count});
  const image::DownsampleArguments args{pixels_ptr, height,     width,         channel_count, extent_y,
                                        extent_x,   output_ptr, output_height, output_width};
  const py::gil_scoped_release release_gil;
  dispatch_isa([&](auto isa) { image::downsample_area<isa>(args); });
}

void align_images(py::handle first, py::handle second, py::handle warps, int iteration_count, float damping,
                  py::handle correlations, py::handle overlaps, int thread_count) {
  const BufferView first_view(first, "first"), warps_view(warps, "warps");
  const int64_t pair_count = first_view.get_extent(3, 0), side = first_view.get_extent(3, 1);
  const int64_t warp_count = warps_view.get_extent(4, 1);
  if (side < 4 || side > 1024 || side % 4) {
    throw py::value_error(py::str("the side of the images must be a multiple of 4 up to 1024, not {}").format(side));
  }
  const image::AlignArguments args{first_view.get_data<const float>({pair_count, side, side}),
                                   get_buffer<const float>(second, "second", {pair_count, side, side}),
                                   pair_count,
                                   warp_count,
                                   int(side),
                                   iteration_count,
                                   damping,
                                   warps_view.get_data<float>({pair_count, warp_count, 2, 3}),
                                   get_buffer<float>(correlations, "correlations", {pair_count, warp_count}),
                                   get_buffer<float>(overlaps, "overlaps", {pair_count, warp_count}),
                                   validate_thread_count(thread_count)};
  const py::gil_scoped_release release_gil;
  dispatch_isa([&](auto isa) { image::align_images<isa>(args); });
}

}  // namespace

void bind_image(py::module_& module) {
  module.def("resample", resample, "pixels"_a, "windows"_a, "gain"_a, "bias"_a, "output"_a, "thread_count"_a);
  module.def("downsample_area", downsample_area, "pixels"_a, "extent_y"_a, "extent_x"_a, "output"_a);
  module.def("align_images", align_images, "first"_a, "second"_a, "warps"_a, "iteration_count"_a, "damping"_a,
             "correlations"_a, "overlaps"_a, "thread_count"_a);
}

}  // namespace gmmhm
