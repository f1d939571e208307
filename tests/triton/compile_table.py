"""Compile variants of the Triton kernels, and print each one's registers, spills and shared memory as JSON.

`python -m tests.triton.compile_table FUNCTION SCOPE CAPABILITY`, where SCOPE is "common", "covering" or "all". It runs
in a separate process, because the test process configures the kernels for the interpreter.
"""

import itertools
import json
import sys
from unittest import mock

import torch

from bench.sass import Launch, compile_launch, record_launches
from gmmhm_fast.backends.triton import noise, rows, table
from gmmhm_fast.backends.triton.launch import Kernel
from gmmhm_fast.reference.noise import DISTRIBUTIONS

_TILES = {
    "log_softmax": table.SOFTMAX,
    "cross_entropy": table.SOFTMAX,
    "softmax_variance": table.SOFTMAX,
    "binary_cross_entropy": table.SIGMOID,
    "sigmoid_variance": table.SIGMOID,
    "joint_binary_cross_entropy": table.JOINT,
    "joint_cross_entropy": table.POSITIONS,
}
_MODES_WITHOUT_GRADIENT = (rows.MEAN.value, rows.SOFTMAX_VARIANCE.value, rows.SIGMOID_VARIANCE.value)


def list_all_variants(function):
    """Each table entry at its largest rank, on one tile of classes and on several; and no factors at all."""
    launches = {}
    for tile, compute_gradient, samples, distribution, sobol in itertools.product(
        _TILES[function], (True, False), (1, 2000, 10**6), (*DISTRIBUTIONS, "none"), (False, True)
    ):
        rank = tile.rank + 64 * tile.has_rank_loop
        for classes in (tile.classes, *(min(count, tile.max_classes) for count in (tile.classes + 1, 2000))):
            for launch in record_launches(function, 1, classes, rank, samples, sobol, compute_gradient, distribution):
                launches[launch.name, *launch.constants.values()] = launch
    return [*launches.values(), *record_launches(function, 1, 2, 0, 1, False, True)]


def list_requirements(launch):
    """The combinations of constants that compiling `launch` covers.

    They are each link with each tile and with each option, each tile with each estimator, and each estimator with each
    distribution. Tiles count only in the variants that hold the most values, those with ε_C and any gradient.
    """
    constants = launch.constants
    link = launch.name, constants.get("MODE"), constants.get("HAS_SOFTMAX")
    tile = tuple(value for name, value in constants.items() if name.startswith("BLOCK_")), launch.warp_count
    options = {name: value for name, value in constants.items() if not name.startswith("BLOCK_")}
    requirements = {(link, name, value) for name, value in options.items()}
    requirements.add((launch.name, options.get("SOBOL"), options.get("DISTRIBUTION"), options.get("USE_DOT")))
    if options.get("DISTRIBUTION") != noise.NO_NOISE.value:
        has_gradient, has_normalizers = options.get("COMPUTE_JACOBIAN"), options.get("HAS_NORMALIZERS")
        requirements.add((launch.name, tile, options.get("SOBOL"), has_normalizers, has_gradient is not False))
        size = [constants.get(name) for name in ("BLOCK_CLASSES", "BLOCK_RANK", "BLOCK_SPLITS", "HAS_RANK_LOOP")]
        if has_gradient is not False or link[1] in _MODES_WITHOUT_GRADIENT:
            requirements.add((link, *size))
    return requirements


def list_covering_variants(function):
    """`function`'s part of a small set of variants that covers every requirement, selected greedily."""
    candidates = [(name, launch, list_requirements(launch)) for name in _TILES for launch in list_all_variants(name)]
    uncovered = set().union(*(requirements for *_, requirements in candidates))
    while uncovered:
        name, launch, requirements = max(candidates, key=lambda candidate: len(candidate[2] & uncovered))
        uncovered -= requirements
        if name == function:
            yield launch


def list_common_variants(function):
    """Loss and gradient on the three kernel designs: registers, one tensor-core tile, and several tiles."""
    shapes = [(14, 4)] if function.startswith("joint") else [(3, 2), (100, 6), (1000, 15)]
    cases = [(shape, False) for shape in shapes]
    if function == "cross_entropy":  # Sobol points are the same code in every mode
        cases += [((3, 2), True), ((1000, 15), True)]
    return [launch for shape, sobol in cases for launch in record_launches(function, 16, *shape, 10_000, sobol, True)]


def list_resnet_variants(dtype):
    """The distinct launches of a fused ResNet's forward and backward pass."""
    import timm

    from gmmhm_fast.fusion.resnet import fuse_resnet

    launches = {}

    def record_launch(kernel, program_count, *arguments):
        launch = Launch(kernel, *arguments)
        launches[launch.name, *launch.constants.values()] = launch

    with mock.patch.object(Kernel, "__call__", record_launch):
        fused = fuse_resnet(timm.create_model("test_resnet", num_classes=0).to("meta"), dtype)
        fused(torch.empty(2, 3, 32, 32, device="meta")).sum().backward()
    return launches.values()


if __name__ == "__main__":
    function, scope, capability = sys.argv[1:]
    list_variants = {"common": list_common_variants, "covering": list_covering_variants, "all": list_all_variants}
    for launch in list_resnet_variants(torch.bfloat16) if function == "resnet" else list_variants[scope](function):
        binary = compile_launch(launch, int(capability))
        resources = binary.registers, binary.spilled_bytes, binary.shared_bytes
        print(json.dumps([launch.name, launch.constants, *resources], default=str), flush=True)
