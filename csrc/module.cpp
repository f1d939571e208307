// The module gmmhm_fast._C. Python allocates all outputs, and the kernels write to them in place.
#include "csrc/buffers.h"
#include "kernels/simd/elementwise.h"
#include "kernels/simd/isa.h"

namespace gmmhm {
namespace {

constexpr const char* kIsaNames[] = {"baseline", "avx2", "avx512"};

py::list list_instruction_sets() {
  py::list names;
  for (int isa = 0; isa <= int(detect_widest_isa()); ++isa) names.append(kIsaNames[isa]);
  return names;
}

void select_instruction_set(const std::string& name) {
  for (int isa = 0; isa <= int(detect_widest_isa()); ++isa) {
    if (name == kIsaNames[isa]) return get_selected_isa().store(Isa(isa));
  }
  throw py::value_error(
      py::str("name must be one of this CPU's instruction sets {}, not {!r}").format(list_instruction_sets(), name));
}

template <VectorFunction function>
void apply_vector_function(py::handle input, py::handle output) {
  const int64_t size = BufferView(input, "input").get_extent(1, 0);
  const float* input_ptr = get_buffer<const float>(input, "input", {size});
  float* output_ptr = get_buffer<float>(output, "output", {size});
  dispatch_isa([&](auto isa) { apply_elementwise<isa>(function, input_ptr, output_ptr, size); });
}

}  // namespace

void bind_em(py::module_& module);
void bind_image(py::module_& module);
void bind_monte_carlo(py::module_& module);
void bind_quadrature(py::module_& module);

PYBIND11_MODULE(_C, module) {
  bind_em(module);
  bind_image(module);
  bind_monte_carlo(module);
  bind_quadrature(module);
#ifdef GMMHM_CUDA
  module.attr("has_cuda") = true;
#else
  module.attr("has_cuda") = false;
#endif
  module.def("list_instruction_sets", list_instruction_sets);
  module.def("get_instruction_set", [] { return kIsaNames[int(get_selected_isa().load())]; });
  module.def("select_instruction_set", select_instruction_set, "name"_a);
  module.def("exp2", apply_vector_function<VectorFunction::exp2>, "input"_a, "output"_a);
  module.def("log2", apply_vector_function<VectorFunction::log2>, "input"_a, "output"_a);
}

}  // namespace gmmhm
