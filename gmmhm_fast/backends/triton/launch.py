"""Compile and launch a Triton kernel.

A kernel is specialized on its constants and its arguments' types only, never on their values or alignment. So a new
batch size compiles nothing, a launch is one dictionary lookup, and `compile_for` produces, on a machine without a
GPU, the same binary that a GPU would run.
"""

import inspect
import operator
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, CompiledKernel

INTERPRETED: bool = triton.knobs.runtime.interpret
_POINTER_TYPES = {
    torch.float64: "*fp64",
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.int64: "*i64",
    torch.int32: "*i32",
    torch.uint8: "*u8",
}
TRITON_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}
ALIGNMENT = 16  # bytes; the widest load and store


class Kernel:
    """A `@triton.jit` function whose parameters are pointers (`*_ptr`), then scalars, then constants.

    Each scalar is annotated with its type, such as `tl.int32`. A kernel that accepts several pointer dtypes needs the
    dtype among its constants, which are the key of the compilation cache.

    Args:
        function: The `@triton.jit` function.
        aligned: Whether the caller guarantees that each tensor's address is a multiple of `ALIGNMENT`.
        options: Options for the compiler.

    Example:
        >>> launch_fill = Kernel(fill_kernel)
        >>> launch_fill(program_count, {"output_ptr": output, "size": len(output), "BLOCK_SIZE": 256}, warp_count=4)
    """

    def __init__(self, function: Any, aligned: bool = False, **options: Any) -> None:
        self.function, self.aligned = function, aligned
        # Triton 3.10 disables fused multiply-add by default, which adds 11% of instructions at three classes.
        self.options = {"num_stages": 1, "enable_fp_fusion": True, **options}
        self._compiled: dict[tuple[Any, ...], CompiledKernel] = {}
        parameters = inspect.signature(function.fn).parameters
        self._get_ordered_values = operator.itemgetter(*parameters)
        self._pointer_count = sum(name.endswith("_ptr") for name in parameters)
        self._constants_start = sum(parameter.annotation is not tl.constexpr for parameter in parameters.values())

    def __call__(
        self, program_count: int, arguments: dict[str, Any], warp_count: int, max_registers: int | None = None
    ) -> None:
        """Launch on the first tensor's device, on torch's current stream for that device.

        `arguments` maps each parameter's name to its value; keyword arguments would cost the host 1 to 2 µs more per
        launch. `max_registers` is per thread.
        """
        values = self._get_ordered_values(arguments)
        if len(values) != len(arguments):
            raise TypeError(f"unexpected kernel arguments: {sorted(arguments.keys() - self.function.arg_names)}")
        if INTERPRETED:
            with np.errstate(all="ignore"):  # masked lanes compute log 0 and 0 / 0
                self.function[(program_count,)](*values)
            return
        device = values[0].get_device()
        if device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(program_count, arguments, warp_count, max_registers)
        key = (device, values[self._constants_start :], warp_count, max_registers)
        compiled, driver = self._compiled.get(key), triton.runtime.driver.active
        if compiled is None:
            compiled = self.compile_for(driver.get_current_target(), arguments, warp_count, max_registers)
            self._compiled[key] = compiled
        pointers = map(Tensor.data_ptr, values[: self._pointer_count])
        scalars_and_constants = values[self._pointer_count :]
        compiled[program_count, 1, 1](*pointers, *scalars_and_constants, stream=driver.get_current_stream(device))

    def compile_for(
        self, target: GPUTarget, arguments: dict[str, Any], warp_count: int, max_registers: int | None = None
    ) -> CompiledKernel:
        """Compile the variant that a launch with `arguments` runs on `target`. This needs no GPU."""
        parameters = self.function.params
        signature = {parameter.name: _get_type(parameter, arguments[parameter.name]) for parameter in parameters}
        constants = {parameter.name: arguments[parameter.name] for parameter in parameters if parameter.is_constexpr}
        attributes = {
            (index,): [["tt.divisibility", ALIGNMENT]] for index in range(self._pointer_count) if self.aligned
        }
        source = ASTSource(self.function, signature, constants, attributes)
        return triton.compile(source, target, {"num_warps": warp_count, "maxnreg": max_registers, **self.options})


def _get_type(parameter: Any, value: Any) -> str:
    if isinstance(value, Tensor):
        return _POINTER_TYPES[value.dtype]
    return "constexpr" if parameter.is_constexpr else parameter.annotation_type


def to_loop_bound(count: int) -> Any:
    """Wrap an int that a kernel passes to `range`. Triton 3.6's interpreter only loops to a constant bound."""
    return tl.constexpr(count) if INTERPRETED else count


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
