// Binding of kernels/quadrature.
#include "kernels/quadrature/quadrature.h"

#include "csrc/buffers.h"

namespace gmmhm {
namespace {

// `values` is [B, C], or a scalar that receives their sum.
void run_quadrature(py::handle loc, py::handle diag, py::handle factors, float temperature, py::handle target,
                    py::handle weight, float reduction_scale, py::handle values, py::handle jacobian,
                    int thread_count) {
  const BufferView factors_view(factors, "factors"), values_view(values, "values");
  const int64_t batch_size = factors_view.get_extent(3, 0), class_count = factors_view.get_extent(3, 1);
  const int64_t rank = factors_view.get_extent(3, 2);
  float* sum_ptr = values_view.get_ndim() == 0 ? values_view.get_data<float>({}) : nullptr;
  const quadrature::KernelArguments args{
      get_buffer<const float>(loc, "loc", {batch_size, class_count}),
      get_buffer<const float>(diag, "diag", {batch_size, class_count}),
      factors_view.get_data<const float>({batch_size, class_count, rank}),
      batch_size * class_count,
      rank,
      temperature,
      get_optional_buffer<const float>(target, "target", {batch_size, class_count}),
      get_optional_buffer<const float>(weight, "weight", {batch_size, class_count}),
      reduction_scale,
      sum_ptr ? nullptr : values_view.get_data<float>({batch_size, class_count}),
      get_optional_buffer<float>(jacobian, "jacobian", {batch_size, class_count, 2 + rank})};
  validate_thread_count(thread_count);
  validate_binary_targets(args.target_ptr, args.weight_ptr, batch_size * class_count);
  const py::gil_scoped_release release_gil;
  const double sum = dispatch_isa([&](auto isa) { return quadrature::run_quadrature<isa>(args, thread_count); });
  if (sum_ptr) *sum_ptr = sum;
}

}  // namespace

void bind_quadrature(py::module_& module) {
  module.def("run_quadrature", run_quadrature, "loc"_a, "diag"_a, "factors"_a, "temperature"_a, "target"_a, "weight"_a,
             "reduction_scale"_a, "values"_a, "jacobian"_a, "thread_count"_a);
}

}  // namespace gmmhm
