"""The kernel that draws the samples. One program sums over one split of the samples, for one tile of classes.

With USE_DOT, a step is one tile [BLOCK_CLASSES, 4·BLOCK_QUADS] and the low-rank products run on the tensor cores.
Without it, a step is four tiles [BLOCK_CLASSES, BLOCK_QUADS], the products are unrolled over the rank, and every sum
stays in its thread's registers until the end.

Underflow is handled by retrying. The first attempt sums unscaled weights and tracks their maximum logarithm. Only if
a sum is below 2⁻⁶⁰ does the program repeat the loop, with the weights scaled by that maximum. JOINT also
repeats it above 2⁶⁰, and with normalizers reads the maximum beforehand.
"""

import triton
import triton.language as tl

from gmmhm_fast.backends.triton import fastmath as fm
from gmmhm_fast.backends.triton import links, logits, noise, rows, sums
from gmmhm_fast.backends.triton.rows import (
    BACKWARD,
    HEADER_SIZE,
    JOINT,
    MEAN,
    SIGMOID,
    SIGMOID_VARIANCE,
    SOFTMAX_VARIANCE,
    STATISTIC_COUNT,
    TARGET,
)

_UNDERFLOW_THRESHOLD = tl.constexpr(2.0**-60)


@triton.jit
def sampling_kernel(
    loc_ptr: tl.tensor,
    diag_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    row_ids_ptr: tl.tensor,
    sobol_directions_ptr: tl.tensor,
    target_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    log_probs_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    upstream_ptr: tl.tensor,
    normalizers_ptr: tl.tensor,
    scratch_ptr: tl.tensor,
    C: tl.int32,
    R: tl.int32,
    scale: tl.float32,
    row_id_mode: tl.int32,
    quad_index_bits: tl.int32,
    has_weight: tl.int32,
    ignore_index: tl.int64,
    first_row: tl.int32,
    quads_per_row: tl.int32,
    B: tl.int32,
    S: tl.int32,
    split_count: tl.int32,
    steps_per_split: tl.int32,
    MODE: tl.constexpr,
    SOBOL: tl.constexpr,
    DISTRIBUTION: tl.constexpr,
    COMPUTE_JACOBIAN: tl.constexpr,
    HAS_NORMALIZERS: tl.constexpr,
    USE_DOT: tl.constexpr,
    HAS_RANK_LOOP: tl.constexpr,
    BLOCK_CLASSES: tl.constexpr,
    BLOCK_QUADS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    """Write each split's sums of weights and of their gradients to the scratch buffer.

    Args:
        loc_ptr, diag_ptr, factors_ptr: The logit distribution: [B, C], [B, C] and [B, C, R].
        seed_ptr: An int64 scalar.
        row_ids_ptr: int64 [B]. Read if `row_id_mode` is ROW_ID.
        sobol_directions_ptr: int32 [R + C or more, SOBOL_BITS]. Read with SOBOL.
        target_ptr: int64 [B] for TARGET, which skips the rows whose target is `ignore_index`; [B, C] for JOINT.
        weight_ptr: [B, C] for SIGMOID, [C] for TARGET, otherwise [B]. Read if `has_weight` is nonzero. JOINT
            always reads [B, C], and has `has_weight` 0.
        log_probs_ptr, residual_ptr, upstream_ptr: MEAN's outputs and their gradient, [B, C]. Read in mode BACKWARD.
        normalizers_ptr: The output of `normalizer_kernel`, `quads_per_row` quads per row. Read with HAS_NORMALIZERS.
        scratch_ptr: The output, whose layout is in `rows`.
        scale: log₂e / τ.
        row_id_mode: ROW_INDEX, ROW_ID or ROW_ZERO of `noise`.
        quad_index_bits: The bit length of the last quad's index.
        first_row: The first row of this launch's slice of the batch.
        split_count, steps_per_split: The partition of the S samples. A step is 4·BLOCK_QUADS samples.
        MODE, DISTRIBUTION: A mode of `rows`, and a distribution of `noise`.
        COMPUTE_JACOBIAN: Whether to sum the gradients too.
        BLOCK_RANK: R, padded if USE_DOT. With HAS_RANK_LOOP, the number of ranks whose gradient one program sums.
    """
    weighting = (target_ptr, weight_ptr, has_weight, ignore_index)
    program = tl.program_id(0) - 1
    if program < 0:  # one extra program sets up the header for `merge_kernel`
        if MODE == TARGET:
            tl.store(scratch_ptr + rows.DIVISOR, rows.sum_target_weights(weighting, B, C))
        tl.store(scratch_ptr + rows.COMPLETION_COUNTER, 0.0)
        return
    first_rank = 0
    if HAS_RANK_LOOP and COMPUTE_JACOBIAN:  # these programs differ only in which factors' gradients they sum
        first_rank = program % tl.cdiv(R, BLOCK_RANK) * BLOCK_RANK
        program //= tl.cdiv(R, BLOCK_RANK)
    split = program % split_count
    local_row = program // split_count // tl.cdiv(C, BLOCK_CLASSES)
    class_index = (
        program // split_count % tl.cdiv(C, BLOCK_CLASSES) * BLOCK_CLASSES + tl.arange(0, BLOCK_CLASSES)[:, None]
    )
    row = (first_row + local_row).to(tl.int64)
    entry = row * C + class_index
    class_mask = class_index < C

    # 1. Return if everything is skipped; otherwise load the tile's parameters.
    if MODE == SIGMOID:
        class_mask &= rows.load_entry_weight(weighting, row, entry, class_mask, C, MODE) != 0
        if tl.max(class_mask.to(tl.int32)) == 0:
            return
        max_loc = 0.0
    elif MODE == JOINT:
        labels, class_mask = rows.load_labels((loc_ptr, target_ptr, weight_ptr), entry, class_mask, scale)
        max_loc = 0.0
    elif MODE == SIGMOID_VARIANCE:
        max_loc = 0.0
    else:
        if rows.load_entry_weight(weighting, row, row, row >= 0, C, MODE) == 0:
            return
        max_loc = (
            rows.find_max_loc(loc_ptr + row * C, C)
            if HAS_NORMALIZERS
            else tl.max(rows.load_loc(loc_ptr + entry, class_mask, 0.0, 1.0))
        )
    tile_parameters = logits.load_tile_parameters(
        (diag_ptr, factors_ptr),
        entry,
        class_index,
        class_mask,
        R,
        first_rank,
        scale,
        USE_DOT,
        HAS_RANK_LOOP,
        BLOCK_RANK,
    )
    noise_state = noise.load_noise_state(seed_ptr, row_ids_ptr, sobol_directions_ptr, row, row_id_mode, quad_index_bits)
    if MODE == TARGET:
        label = tl.load(target_ptr + row).to(tl.int32)
        target = (class_index == label, rows.load_loc(loc_ptr + row * C + label, label >= 0, max_loc, scale))
        mean = rows.load_loc(loc_ptr + entry, class_mask & (class_index != label), max_loc, scale)
    else:
        mean = rows.load_loc(loc_ptr + entry, class_mask, max_loc, scale)
    if MODE == SOFTMAX_VARIANCE:
        is_top_class = class_index == rows.find_top_class(loc_ptr + row * C, C, max_loc)
    if MODE == BACKWARD:
        backward_inputs = rows.load_backward_inputs(
            (log_probs_ptr, residual_ptr, upstream_ptr), entry, class_mask, mean
        )

    # 2. Sum over the split's samples, a second time after an underflow.
    TILE_COUNT: tl.constexpr = 1 if USE_DOT else 4
    IS_VARIANCE: tl.constexpr = (MODE == SOFTMAX_VARIANCE) | (MODE == SIGMOID_VARIANCE)
    HAS_ROW_WEIGHT: tl.constexpr = (MODE == TARGET) | (MODE == JOINT)
    CAN_RETRY: tl.constexpr = (
        (MODE == SIGMOID) | (MODE == TARGET) | (MODE == MEAN) | ((MODE == JOINT) & (not HAS_NORMALIZERS))
    )
    WEIGHT_COUNT: tl.constexpr = 1 if HAS_ROW_WEIGHT else BLOCK_CLASSES  # per sample
    BLOCK_COLUMNS: tl.constexpr = 4 * BLOCK_QUADS // TILE_COUNT
    # A running sum defers its reduction over columns to the end if there are enough registers.
    SUM_COLUMNS: tl.constexpr = 1 if USE_DOT else BLOCK_COLUMNS
    TOTAL_COLUMNS: tl.constexpr = BLOCK_COLUMNS if HAS_ROW_WEIGHT else SUM_COLUMNS
    column = tl.arange(0, BLOCK_COLUMNS)[None, :]
    sample = noise.get_column_samples(BLOCK_QUADS) if USE_DOT else 4 * column
    zero_weights = tl.zeros([WEIGHT_COUNT, TOTAL_COLUMNS], tl.float32)
    zero_sums = (tl.zeros([BLOCK_CLASSES, SUM_COLUMNS], tl.float32),) * (2 if USE_DOT else 2 + BLOCK_RANK)
    if USE_DOT:
        zero_sums += (tl.zeros([BLOCK_CLASSES, BLOCK_RANK], tl.float32),)
    gradient_sums = zero_sums
    shift = tl.zeros([WEIGHT_COUNT, 1], tl.float32)
    total, negative_total = shift, shift
    negative_underflow_mask = shift < 0
    if MODE == JOINT and HAS_NORMALIZERS:
        planes_ptr = normalizers_ptr + local_row.to(tl.int64) * quads_per_row * 12
        shift += sums.find_max_log_weight(planes_ptr, column, sample, split, steps_per_split, S)
    needs_attempt = row >= 0
    # Values hoisted out of this loop would occupy registers throughout the inner loop.
    for attempt in tl.range(2 if CAN_RETRY else 1, disable_licm=True):
        if needs_attempt:
            max_log_weight = zero_weights + fm.LOG_ZERO
            positive, negative, gradient_sums = zero_weights, zero_weights, zero_sums
            for step in range(steps_per_split):
                first_quad = (split * steps_per_split + step) * BLOCK_QUADS
                logit_noise, eps, low_rank_noise = logits.draw_step(
                    noise_state,
                    tile_parameters,
                    first_quad + tl.arange(0, BLOCK_QUADS)[None, :],
                    SOBOL,
                    DISTRIBUTION,
                    USE_DOT,
                    HAS_RANK_LOOP,
                )
                for j in tl.static_range(TILE_COUNT):
                    u = mean + logit_noise[j]
                    log_mask = tl.where(sample + j < S - 4 * first_quad, 0.0, -float("inf"))
                    step_normalizers_ptr = (
                        normalizers_ptr + (local_row.to(tl.int64) * quads_per_row + first_quad) * 12 + column
                        if HAS_NORMALIZERS
                        else None
                    )
                    if MODE == SIGMOID:
                        log_weight, sample_weight, negative_weight, gradient = links.evaluate_sigmoid(
                            u, log_mask, shift
                        )
                        negative = sums.accumulate_samples(negative, negative_weight)
                    elif MODE == TARGET:
                        log_weight, sample_weight, gradient = links.evaluate_target_softmax(
                            u, logit_noise[j], log_mask, shift, target, step_normalizers_ptr, 4 * BLOCK_QUADS
                        )
                    elif MODE == MEAN:
                        log_weight, sample_weight = links.evaluate_softmax(
                            u, mean - shift + logit_noise[j], log_mask, step_normalizers_ptr
                        )
                    elif MODE == JOINT:
                        log_weight, sample_weight, gradient = links.evaluate_joint(
                            logit_noise[j], log_mask, shift, labels, step_normalizers_ptr, 4 * BLOCK_QUADS
                        )
                    elif MODE == SIGMOID_VARIANCE:
                        probs = links.compute_smaller_sigmoid(u, mean)
                    elif MODE == SOFTMAX_VARIANCE:
                        probs = links.compute_smaller_softmax(u, is_top_class, step_normalizers_ptr, 4 * BLOCK_QUADS)
                    else:
                        gradient = links.compute_softmax_gradient(
                            u, logit_noise[j], log_mask, backward_inputs, step_normalizers_ptr, 4 * BLOCK_QUADS
                        )
                    if IS_VARIANCE:
                        shift, positive, negative = sums.accumulate_deviations(
                            (shift, positive, negative), probs, log_mask == 0, step == 0 if j == 0 else False
                        )
                    elif MODE != BACKWARD:
                        max_log_weight = tl.maximum(
                            max_log_weight, tl.max(log_weight, 1, keep_dims=True) if TOTAL_COLUMNS == 1 else log_weight
                        )
                        positive = sums.accumulate_samples(positive, sample_weight)
                    if COMPUTE_JACOBIAN:
                        gradient_sums = sums.accumulate_gradients(
                            gradient_sums, gradient, eps[j], low_rank_noise, j, USE_DOT
                        )

            total, negative_total = tl.sum(positive, 1, keep_dims=True), tl.sum(negative, 1, keep_dims=True)
            if CAN_RETRY and attempt == 0:
                underflow_mask = total < _UNDERFLOW_THRESHOLD
                if MODE == SIGMOID:
                    negative_underflow_mask = negative_total < _UNDERFLOW_THRESHOLD
                    underflow_mask |= negative_underflow_mask
                if MODE == JOINT:  # without the constant loss, a weight can exceed 1
                    underflow_mask |= total > 1 / _UNDERFLOW_THRESHOLD
                if not HAS_ROW_WEIGHT:
                    underflow_mask &= class_mask
                shift = tl.where(underflow_mask, tl.max(max_log_weight, 1, keep_dims=True), 0.0)
                needs_attempt = tl.min(shift) != 0 if MODE == JOINT else tl.min(shift) < 0

    # 3. Store one record per class.
    record_ptr = (
        scratch_ptr
        + HEADER_SIZE
        + (split.to(tl.int64) * B * C + entry) * (STATISTIC_COUNT + (2 + R if COMPUTE_JACOBIAN else 0))
    )
    if MODE == JOINT:
        class_mask = class_index < C
        constant_loss = tl.load(planes_ptr + 8 * BLOCK_QUADS) if HAS_NORMALIZERS else links.sum_constant_losses(labels)
        tl.store(record_ptr + 2, constant_loss, mask=class_mask)
    if IS_VARIANCE:
        split_size = 4 * BLOCK_QUADS * steps_per_split
        tl.store(record_ptr + 2, tl.minimum(S - split * split_size, split_size).to(tl.float32), mask=class_mask)
        tl.store(record_ptr + 3, negative_total, mask=class_mask)
    if MODE != BACKWARD:
        tl.store(record_ptr, tl.where(negative_underflow_mask, 0.0, shift), mask=class_mask)
        tl.store(record_ptr + 1, total, mask=class_mask)
    if MODE == SIGMOID:
        tl.store(record_ptr + 2, tl.where(negative_underflow_mask, shift, 0.0), mask=class_mask)
        tl.store(record_ptr + 3, negative_total, mask=class_mask)
    if COMPUTE_JACOBIAN:
        for k in tl.static_range(2 if USE_DOT else 2 + BLOCK_RANK):
            tl.store(record_ptr + STATISTIC_COUNT + k, tl.sum(gradient_sums[k], 1, keep_dims=True), mask=class_mask)
        if USE_DOT:
            rank = first_rank + tl.arange(0, BLOCK_RANK)[None, :]
            tl.store(record_ptr + STATISTIC_COUNT + 2 + rank, gradient_sums[2], mask=class_mask & (rank < R))
