"""Every entry of the launch table, through the real launch code."""

import pytest

from gmmhm_fast.diagnostics.kernel_parity import ALL_OPS, JOINT_OP, JOINT_SOFTMAX_OP, OPS, VARIANCE_OPS
from tests.ops.support import on_triton

pytest.importorskip("triton")
from gmmhm_fast.backends.triton import plan, table


def list_cases():
    for op in OPS:
        for tile in table.SOFTMAX if op in ("mc_log_softmax", "mc_cross_entropy") else table.SIGMOID:
            if tile.has_rank_loop:  # test_rank_loop_matches_reference
                continue
            for classes in {tile.classes - 1, min(tile.classes + 3, tile.max_classes - 1)}:
                yield op, classes, tile.rank - 1
    yield JOINT_OP, 15, 3
    yield JOINT_OP, 67, 63
    yield JOINT_SOFTMAX_OP, 2, 15


@pytest.fixture
def patch_table(monkeypatch):
    plan.make_plan.cache_clear()
    yield lambda name, value: monkeypatch.setattr(table, name, value)
    plan.make_plan.cache_clear()


@on_triton
@pytest.mark.parametrize("estimator", ["mc", "sobol"])
@pytest.mark.parametrize(("op", "classes", "rank"), sorted(set(list_cases())))
def test_each_tile_matches_reference(runner, op, classes, rank, estimator):
    batch, samples = (3, 1037) if runner.device == "cuda" else (1, 29)
    runner.assert_parity(op, runner.make_inputs(op, batch, classes, rank), samples=samples, estimator=estimator)


@on_triton
@pytest.mark.parametrize("op", [*OPS, JOINT_OP, *VARIANCE_OPS])
@pytest.mark.parametrize(("classes", "samples"), [(3, 601), (131, 109)])
def test_multiple_steps_splits_and_slices_match_reference(runner, op, classes, samples, patch_table):
    patch_table("split_samples", lambda tile, *_: (-(-samples // (12 * tile.quads)), 3))
    patch_table("MAX_NORMALIZER_ELEMENTS", 1)
    inputs = runner.make_inputs(op, 2, classes, 1)
    inputs[0][1] *= 100  # so that this row's splits have different shifts
    runner.assert_parity(op, inputs, samples=samples)


@on_triton
@pytest.mark.parametrize("op", [JOINT_OP, JOINT_SOFTMAX_OP])
def test_multiple_tiles_and_splits_of_positions_match_reference(runner, op, patch_table):
    patch_table("MIN_TWO_PASS_LABELS", 1)
    patch_table("POSITIONS", (table.POSITIONS[0]._replace(programs=4),))  # two steps and two splits
    inputs = runner.make_inputs(op, 1, 131 if op == JOINT_OP else 2, 1, position_count=131)
    inputs[3][:, ::7] = -1
    runner.assert_parity(op, [inputs[0], inputs[1] / 4, inputs[2] / 4, inputs[3]], samples=21, ignore_index=-1)


@on_triton
@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("merge_config", table.MERGE_CONFIGS)
def test_each_merge_config_matches_reference(runner, op, merge_config, patch_table):
    patch_table("MERGE_CONFIGS", (merge_config,))
    runner.assert_parity(op, runner.make_inputs(op, 2, 3, 1), samples=5 * 128 - 1)


@pytest.mark.parametrize("tile", table.SOFTMAX + table.SIGMOID + table.JOINT)
@pytest.mark.parametrize("samples", [1, 128, 129, 10_001, 2**30])
def test_splits_cover_the_samples_and_none_is_empty(tile, samples):
    splits, steps = table.split_samples(tile, 3, 5, samples)
    assert (splits - 1) * steps * 4 * tile.quads < samples <= splits * steps * 4 * tile.quads


@on_triton
@pytest.mark.parametrize("op", ALL_OPS)
def test_rank_loop_matches_reference(runner, op):
    """150 factors are three programs' gradients, and their last block of the product is partial."""
    inputs = runner.make_inputs(op, 1, 2, 40) if op == JOINT_SOFTMAX_OP else runner.make_inputs(op, 1, 5, 150)
    runner.assert_parity(op, inputs, samples=13, has_diag=op in VARIANCE_OPS)


@on_triton
@pytest.mark.parametrize(
    ("op", "classes", "rank", "estimator", "distribution"),
    [
        ("mc_cross_entropy", 3, 1, "mc", "gumbel"),
        ("mc_cross_entropy", 3, 40, "sobol", "logistic"),
        ("mc_binary_cross_entropy", 3, 5, "mc", "logistic"),
        ("mc_binary_cross_entropy", 3, 0, "sobol", "gumbel"),
    ],
)
def test_each_distribution_matches_reference(runner, op, classes, rank, estimator, distribution):
    inputs = runner.make_inputs(op, 1, classes, rank)
    runner.assert_parity(op, inputs, samples=13, estimator=estimator, distribution=distribution)
