"""The launches of a Monte Carlo op, as a function of its mode and shapes."""

import functools
from typing import Any, NamedTuple

from gmmhm_fast.backends.triton import noise, rows, table
from gmmhm_fast.backends.triton.launch import ceil_div, to_loop_bound

NORMALIZERS_PER_QUAD = 12  # three planes of four samples
_DISTRIBUTIONS = {"normal": noise.NORMAL, "logistic": noise.LOGISTIC, "gumbel": noise.GUMBEL, "none": noise.NO_NOISE}


class LaunchPlan(NamedTuple):
    """Everything about an op's launches that depends only on its mode and shapes.

    Each `*_arguments` holds those arguments of one kernel, by name.
    """

    tile: table.TileConfig
    sampling_arguments: dict[str, Any]
    sampling_programs_per_row: int
    normalizer_tile: table.TileConfig | None  # None for one pass
    normalizer_arguments: dict[str, Any]
    quads_per_row: int  # in the normalizer's output
    rows_per_slice: int
    merge_arguments: dict[str, Any]
    merge_program_count: int
    merge_warp_count: int
    scratch_size: int


def get_noise_arguments(tile: table.TileConfig, sobol: bool, distribution: str, samples: int) -> dict[str, Any]:
    return {
        "SOBOL": sobol,
        "DISTRIBUTION": _DISTRIBUTIONS[distribution].value,
        "HAS_RANK_LOOP": tile.has_rank_loop,
        "quad_index_bits": to_loop_bound(((samples - 1) // 4).bit_length()),
    }


@functools.lru_cache(maxsize=1024)
def make_plan(
    mode: int, compute_jacobian: bool, sobol: bool, distribution: str, shape: tuple[int, int, int], samples: int
) -> LaunchPlan:
    """Plan the launches for `shape` = (B, C, R). Cached, since at small shapes the host's time is the whole cost."""
    batch_size, class_count, rank = shape
    is_per_class = mode in (rows.SIGMOID.value, rows.SIGMOID_VARIANCE.value)
    is_joint = mode == rows.JOINT.value
    tiles = table.SIGMOID if is_per_class else table.JOINT if is_joint else table.SOFTMAX
    tile = table.select_tile(tiles, class_count, rank, sobol)
    split_count, steps_per_split = table.split_samples(tile, batch_size, class_count, samples)
    common = dict(
        get_noise_arguments(tile, sobol, distribution, samples), C=to_loop_bound(class_count), R=rank, MODE=mode
    )

    normalizer, normalizer_arguments, quads_per_row, rows_per_slice = None, {}, 0, batch_size
    if not is_per_class and (class_count > tile.classes or tile.rank > table.ONE_PASS_RANK):
        normalizer = table.select_tile(
            table.JOINT_NORMALIZER if is_joint else table.NORMALIZER, class_count, rank, sobol
        )
        quads_per_row = ceil_div(split_count * steps_per_split * tile.quads, normalizer.quads) * normalizer.quads
        max_rows = table.MAX_NORMALIZER_ELEMENTS // (NORMALIZERS_PER_QUAD * quads_per_row)
        rows_per_slice = min(max(max_rows, 1), batch_size)
        normalizer_arguments = dict(
            common,
            quads_per_row=quads_per_row,
            BLOCK_CLASSES=normalizer.classes,
            BLOCK_QUADS=normalizer.quads,
            BLOCK_RANK=normalizer.rank,
            BLOCK_STEP_QUADS=tile.quads,
        )
    sampling_arguments = dict(
        common,
        quads_per_row=quads_per_row,
        B=to_loop_bound(batch_size),
        S=samples,
        split_count=split_count,
        steps_per_split=to_loop_bound(steps_per_split),
        COMPUTE_JACOBIAN=compute_jacobian,
        HAS_NORMALIZERS=normalizer is not None,
        USE_DOT=tile.dot,
        BLOCK_CLASSES=tile.classes,
        BLOCK_QUADS=tile.quads,
        BLOCK_RANK=tile.rank if tile.dot else rank,
    )

    merge_config, width = table.select_merge_config(split_count), 2 + rank if compute_jacobian else 1
    merge_program_count = ceil_div(batch_size * class_count * width, merge_config.block)
    merge_arguments = dict(
        B=batch_size,
        C=class_count,
        K=width,
        S=float(samples),
        split_count=to_loop_bound(split_count),
        program_count=to_loop_bound(merge_program_count),
        MODE=mode,
        COMPUTE_JACOBIAN=compute_jacobian,
        BLOCK_SPLITS=merge_config.splits,
        BLOCK_ELEMENTS=merge_config.block,
    )
    records_size = split_count * batch_size * class_count * (rows.STATISTIC_COUNT.value + compute_jacobian * width)
    rank_block_count = ceil_div(rank, tile.rank) if tile.has_rank_loop and compute_jacobian else 1
    return LaunchPlan(
        tile=tile,
        sampling_arguments=sampling_arguments,
        sampling_programs_per_row=ceil_div(class_count, tile.classes) * split_count * rank_block_count,
        normalizer_tile=normalizer,
        normalizer_arguments=normalizer_arguments,
        quads_per_row=quads_per_row,
        rows_per_slice=rows_per_slice,
        merge_arguments=merge_arguments,
        merge_program_count=merge_program_count,
        merge_warp_count=merge_config.warps,
        scratch_size=rows.HEADER_SIZE.value + records_size + merge_program_count,
    )
