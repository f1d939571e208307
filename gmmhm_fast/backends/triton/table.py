"""Launch configurations. They depend only on the shapes, so nothing is autotuned and results are reproducible."""

from typing import NamedTuple

from gmmhm_fast.backends.triton.launch import ceil_div

UNBOUNDED = 2**31


class TileConfig(NamedTuple):
    """For up to `max_classes` classes and a rank up to `rank`: steps of `classes` by 4·`quads` samples."""

    max_classes: int
    rank: int
    classes: int
    quads: int
    sobol_quads: int  # Sobol points take more registers
    warps: int
    dot: bool = True  # tensor cores; otherwise registers, compiled for the exact rank
    programs: int = 2048  # the samples are split until about this many programs run
    registers: int = 255  # per thread; without a limit, the assembler spills a few to fit more warps
    sobol_classes: int | None = None  # None is `classes`
    has_rank_loop: bool = False  # covers any rank; `rank` is then the number of factors' gradients per program


# The first matching entry is selected.
_FEW_CLASSES = (TileConfig(32, 16, 32, 8, 4, 2, programs=1024), TileConfig(64, 16, 64, 8, 8, 4, programs=1024))
_HIGH_RANK = (
    TileConfig(UNBOUNDED, 32, 128, 8, 4, 8, programs=1024),
    TileConfig(UNBOUNDED, 64, 128, 4, 4, 8, programs=1024),
)
_ANY_RANK = TileConfig(UNBOUNDED, 64, 64, 4, 4, 8, programs=1024, has_rank_loop=True)
SOFTMAX = (
    TileConfig(4, 4, 4, 32, 32, 1, dot=False, programs=1024),
    TileConfig(8, 4, 8, 32, 16, 1, dot=False, programs=1024),
    TileConfig(16, 4, 16, 8, 8, 1, dot=False, programs=1024),
    *_FEW_CLASSES,
    TileConfig(128, 16, 128, 4, 4, 4, programs=1024),
    TileConfig(UNBOUNDED, 16, 128, 8, 4, 4, programs=1024),
    *_HIGH_RANK,
    _ANY_RANK,
)
SIGMOID = (
    TileConfig(32, 4, 4, 32, 16, 1, dot=False, sobol_classes=8),
    *_FEW_CLASSES,
    TileConfig(UNBOUNDED, 16, 128, 4, 4, 4, programs=1024),
    _HIGH_RANK[0],
    TileConfig(UNBOUNDED, 64, 64, 4, 4, 4, programs=1024),
    _ANY_RANK,
)
JOINT = (
    TileConfig(16, 4, 16, 8, 8, 1, dot=False, programs=1024),
    TileConfig(UNBOUNDED, 16, 64, 4, 4, 4, programs=1024),
    TileConfig(UNBOUNDED, 64, 64, 4, 4, 8, programs=1024),
    _ANY_RANK,
)
# The first pass of a softmax over several tiles.
NORMALIZER = (
    TileConfig(UNBOUNDED, 16, 16, 64, 64, 4),
    TileConfig(UNBOUNDED, 32, 16, 64, 32, 4),
    TileConfig(UNBOUNDED, 64, 16, 32, 16, 4),
    TileConfig(UNBOUNDED, 32, 128, 8, 8, 8, has_rank_loop=True),
)
# The same for the joint loss. It has few rows and samples for its many labels, so a program takes fewer samples.
JOINT_NORMALIZER = (*(TileConfig(UNBOUNDED, rank, 64, 8, 8, 4) for rank in (16, 64)), NORMALIZER[-1])
# The joint losses in two passes. A tile's `classes` are positions.
POSITIONS = (
    TileConfig(UNBOUNDED, 16, 64, 4, 4, 4),
    TileConfig(UNBOUNDED, 32, 64, 4, 4, 8, has_rank_loop=True),
)

MIN_TWO_PASS_LABELS = 1024  # JOINT_NORMALIZER has too few programs for more labels
ONE_PASS_RANK = 32  # above it, a softmax in one pass runs out of registers
MAX_STEPS = 2048  # of one program, which bounds the rounding of its running sums
MAX_NORMALIZER_ELEMENTS = 2**24  # stored between the two passes; a larger batch is processed in slices of rows


class MergeConfig(NamedTuple):
    """One program's step: `splits` splits by `block` elements."""

    splits: int
    block: int
    warps: int = 4


MERGE_CONFIGS = (MergeConfig(2, 256), MergeConfig(16, 32), MergeConfig(64, 8))
APPLY_JACOBIAN_WARPS = 4
BLOCK_APPLY_JACOBIAN = 512


def select_tile(tiles: tuple[TileConfig, ...], class_count: int, rank: int, sobol: bool) -> TileConfig:
    tile = next(tile for tile in tiles if class_count <= tile.max_classes and (rank <= tile.rank or tile.has_rank_loop))
    return tile._replace(quads=tile.sobol_quads, classes=tile.sobol_classes or tile.classes) if sobol else tile


def split_samples(tile: TileConfig, batch_size: int, class_count: int, samples: int) -> tuple[int, int]:
    """(splits, steps per split), with no split left empty."""
    steps = ceil_div(samples, 4 * tile.quads)
    target_split_count = max(tile.programs // (batch_size * ceil_div(class_count, tile.classes)), 1)
    steps_per_split = min(ceil_div(steps, target_split_count), MAX_STEPS)
    return ceil_div(steps, steps_per_split), steps_per_split


def select_merge_config(split_count: int) -> MergeConfig:
    return next((config for config in MERGE_CONFIGS if split_count <= 2 * config.splits), MERGE_CONFIGS[-1])
