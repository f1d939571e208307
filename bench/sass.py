"""Compile the Triton kernels ahead of time, with no GPU, and read their machine code.

`python -m bench.sass` prints each sampling kernel's instructions per (sample, class) and the H100 time that they
imply. Those times are estimates.
"""

import re
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from gmmhm_fast.backends import triton as backend
from gmmhm_fast.backends.interface import KernelArguments
from gmmhm_fast.backends.triton.launch import Kernel

# An H100 SXM has 132 multiprocessors of four schedulers, each issuing one instruction to 32 lanes per cycle.
H100_LANE_INSTRUCTIONS_PER_SECOND = 132 * 4 * 32 * 1.98e9
CYCLES_PER_SPECIAL_FUNCTION = 8  # log, sqrt, sin, cos, exp and 1/x share four lanes per scheduler
SHAPES = (
    ("cross_entropy", 16, 3, 2, 10_000),
    ("binary_cross_entropy", 64, 14, 4, 10_000),
    ("cross_entropy", 64, 100, 6, 10_000),
    ("cross_entropy", 128, 1000, 15, 5000),
)


class Launch(NamedTuple):
    kernel: Kernel
    arguments: dict[str, Any]
    warp_count: int
    max_registers: int | None = None

    @property
    def name(self) -> str:
        return self.kernel.function.__name__

    @property
    def constants(self) -> dict[str, Any]:
        return {p.name: self.arguments[p.name] for p in self.kernel.function.params if p.is_constexpr}


class Binary(NamedTuple):
    registers: int
    spilled_bytes: int
    shared_bytes: int
    loop_opcodes: Counter[str]  # the opcodes of the loop that draws the noise


def record_launches(
    function: str,
    batch_size: int,
    class_count: int,
    rank: int,
    samples: int,
    sobol: bool,
    compute_gradient: bool,
    distribution: str = "normal",
) -> list[Launch]:
    """The launches that the real host code makes for one backend function, and for its backward pass."""
    loc = torch.empty(batch_size, class_count, device="meta")
    integers = loc.new_empty(batch_size, dtype=torch.int64)
    arguments = KernelArguments(
        loc,
        loc,
        loc.new_empty(batch_size, class_count, rank),
        integers[0],
        None,
        1.5,
        samples,
        sobol,
        False,
        distribution,
    )
    calls: dict[str, Callable[[], Any]] = {
        "cross_entropy": lambda: backend.cross_entropy(arguments, integers, None, -100, "mean", compute_gradient),
        "binary_cross_entropy": lambda: backend.binary_cross_entropy(arguments, loc, None, "mean", compute_gradient),
        "joint_binary_cross_entropy": lambda: backend.joint_binary_cross_entropy(
            arguments, loc, loc, "mean", compute_gradient
        ),
        "joint_cross_entropy": lambda: backend.joint_cross_entropy(arguments, loc[:, None], "mean", compute_gradient),
        "softmax_variance": lambda: backend.softmax_variance(arguments),
        "sigmoid_variance": lambda: backend.sigmoid_variance(arguments),
        "log_softmax": lambda: (
            backend.log_softmax_backward(arguments, None, loc, loc, loc)
            if compute_gradient
            else backend.log_softmax(arguments, None)
        ),
    }
    launches = []

    def record_launch(kernel: Kernel, program_count: int, *launch_arguments: Any) -> None:
        launches.append(Launch(kernel, *launch_arguments))

    with mock.patch.object(Kernel, "__call__", record_launch):
        result = calls[function]()
        if compute_gradient and function.endswith("cross_entropy"):
            backend.apply_jacobian(result[1], result[0])
    return launches


def compile_launch(launch: Launch, capability: int) -> Binary:
    target = GPUTarget("cuda", capability, 32)
    compiled = launch.kernel.compile_for(target, *launch[1:])
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", "--dump-sass", cubin.name]
        listing = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.findall(r"REG:(\d+) STACK:(\d+)", listing)[0])
    return Binary(registers, stack, compiled.metadata.shared, _count_loop_opcodes(listing))


def _count_loop_opcodes(listing: str) -> Counter[str]:
    """The shortest loop among those with about the most special-function instructions.

    The block that draws exact noise for very large factors is left out. Only that block rounds floats to integers.
    """
    instructions = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?(\w+)(.*?);", listing)
    index = {int(address, 16): i for i, (address, _, _) in enumerate(instructions)}
    jumps = [
        (i, index[int(operands.split("0x")[-1], 16)])
        for i, (_, name, operands) in enumerate(instructions)
        if name == "BRA"
    ]
    edges = sorted({0, len(instructions), *(source + 1 for source, _ in jumps), *(target for _, target in jumps)})
    blocks = {start: Counter(name for _, name, _ in instructions[start:end]) for start, end in pairwise(edges)}
    loops = [Counter[str]()]
    for end, start in jumps:
        body = [block for first, block in blocks.items() if start <= first <= end and not block["FRND"]]
        loops.append(sum(body, Counter[str]()))
    max_special_count = max(loop["MUFU"] for loop in loops)
    return min((loop for loop in loops if loop["MUFU"] >= 0.6 * max_special_count), key=Counter.total)


def normalize_per_element(launch: Launch, count: int) -> float:
    """A count per thread and step, as a count per (sample, class) of the tile."""
    return count * 32 * launch.warp_count / (launch.constants["BLOCK_CLASSES"] * 4 * launch.constants["BLOCK_QUADS"])


def main() -> None:
    print(f"Triton {triton.__version__}, sm_90\n")
    print("| Loss | B, C, R, S | Kernel | Registers | Instructions | Special functions | H100 estimate, µs |")
    print("|---|---|---|---|---|---|---|")
    for function, batch_size, class_count, rank, samples in SHAPES:
        for launch in record_launches(
            function, batch_size, class_count, rank, samples, sobol=False, compute_gradient=True
        ):
            if "BLOCK_QUADS" not in launch.constants:
                continue
            binary = compile_launch(launch, 90)
            width = launch.constants["BLOCK_CLASSES"]
            padding = triton.cdiv(class_count, width) * width / class_count
            issued, special = (
                normalize_per_element(launch, n) * padding
                for n in (binary.loop_opcodes.total(), binary.loop_opcodes["MUFU"])
            )
            cycles = max(issued, special * CYCLES_PER_SPECIAL_FUNCTION)
            seconds = batch_size * class_count * samples * cycles / H100_LANE_INSTRUCTIONS_PER_SECOND
            print(
                f"| {function} | {batch_size}, {class_count}, {rank}, {samples} | {launch.name} | {binary.registers} "
                f"| {issued:.1f} | {special:.1f} | {seconds * 1e6:.0f} |"
            )


if __name__ == "__main__":
    main()
