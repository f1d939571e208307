"""The kernels of the joint losses over many positions, such as an image's pixels.

A tile is [BLOCK_POSITIONS, 4·BLOCK_QUADS] logits of one class of each position. A softmax loops over the classes, so
their number does not affect the tile. With HAS_SOFTMAX false, a position is one binary label and C is 1.
"""

import triton
import triton.language as tl

from gmmhm_fast.backends.triton import fastmath as fm
from gmmhm_fast.backends.triton import links, logits, noise, rows, sums

_NEGLIGIBLE_WEIGHT = tl.constexpr(2.0**-40)


@triton.jit
def _load_positions(
    pointers: tl.tuple,
    row: tl.tensor,
    position: tl.tensor,
    shape: tl.tuple,
    scale: tl.tensor,
    HAS_SOFTMAX: tl.constexpr,
) -> tl.tuple:
    """Return (first entry, first class index within the row, mask), the link's parameters, and the constant losses.

    `pointers` is to loc, target and weight, and `shape` is (P, C). A softmax's parameters are each position's maximum
    loc and total mass. The constant losses, in bits, are the same for every sample.
    """
    loc_ptr, target_ptr, _ = pointers
    P, C = shape
    in_bounds = position < P
    first_index = tl.minimum(position, P - 1) * C  # padding must not read direction numbers past the table
    first_entry = row * P * C + first_index
    if HAS_SOFTMAX:
        max_loc = tl.full(position.shape, fm.LOG_ZERO, tl.float32)
        total_mass = tl.zeros(position.shape, tl.float32)
        total_magnitude, constant_losses = total_mass, total_mass
        for c in range(C):
            mass = tl.load(target_ptr + first_entry + c)
            max_loc = tl.maximum(max_loc, tl.load(loc_ptr + first_entry + c))
            total_mass += mass
            total_magnitude += tl.abs(mass)
        mask = in_bounds & (total_magnitude != 0)
        max_loc = tl.where(mask, max_loc, 0.0)
        for c in range(C):
            bias = rows.load_loc(loc_ptr + first_entry + c, mask, max_loc, scale)
            constant_losses -= tl.load(target_ptr + first_entry + c, mask=mask, other=0.0) * bias
        parameters: tl.tuple = (max_loc, tl.where(mask, total_mass, 0.0))
    else:
        parameters, mask = rows.load_labels(pointers, first_entry, in_bounds, scale)
        constant_losses = parameters[1] * parameters[2] * parameters[3]
    return (first_entry, first_index, mask), parameters, constant_losses


@triton.jit
def _draw_class(
    sampler: tl.tuple,
    positions: tl.tuple,
    c: tl.tensor,
    SOBOL: tl.constexpr,
    DISTRIBUTION: tl.constexpr,
    HAS_RANK_LOOP: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> tl.tuple:
    """The logit noise, ε_C and ε_R of class `c` of each position."""
    diag_ptr, factors_ptr, noise_state, quad, R, first_rank, scale = sampler
    first_entry, first_index, mask = positions
    tile_parameters = logits.load_tile_parameters(
        (diag_ptr, factors_ptr),
        first_entry + c,
        first_index + c,
        mask,
        R,
        first_rank,
        scale,
        True,
        HAS_RANK_LOOP,
        BLOCK_RANK,
    )
    logit_noise, eps, low_rank_noise = logits.draw_step(
        noise_state, tile_parameters, quad, SOBOL, DISTRIBUTION, True, HAS_RANK_LOOP
    )
    return logit_noise[0], eps[0], low_rank_noise


@triton.jit
def position_kernel(
    loc_ptr: tl.tensor,
    diag_ptr: tl.tensor,
    factors_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    row_ids_ptr: tl.tensor,
    sobol_directions_ptr: tl.tensor,
    target_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    samples_ptr: tl.tensor,
    jacobian_ptr: tl.tensor,
    P: tl.int32,
    C: tl.int32,
    R: tl.int32,
    S: tl.int32,
    scale: tl.float32,
    jacobian_scale: tl.float32,
    row_id_mode: tl.int32,
    quad_index_bits: tl.int32,
    split_count: tl.int32,
    tiles_per_split: tl.int32,
    programs_per_split: tl.int32,
    steps_per_program: tl.int32,
    HAS_SOFTMAX: tl.constexpr,
    COMPUTE_JACOBIAN: tl.constexpr,
    SOBOL: tl.constexpr,
    DISTRIBUTION: tl.constexpr,
    HAS_RANK_LOOP: tl.constexpr,
    BLOCK_POSITIONS: tl.constexpr,
    BLOCK_QUADS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
) -> None:
    """Sum the samples' log-likelihoods over a split of a row's positions, or with COMPUTE_JACOBIAN their gradients.

    Args:
        target_ptr, weight_ptr: The masses [B, P, C] and nothing with HAS_SOFTMAX; otherwise both [B, P].
        samples_ptr: float64. The output [B, split_count, S] of base-2 log-likelihoods, or with COMPUTE_JACOBIAN the
            samples' weights [B, S], which sum to 1. A step whose weights are all negligible is skipped.
        jacobian_ptr: [B, P·C, 2 + R], initially 0. With COMPUTE_JACOBIAN, receives `jacobian_scale` times the sums.
        split_count, tiles_per_split: The partition of the P positions.
        programs_per_split, steps_per_program: A split has one program per step of 4·BLOCK_QUADS samples. With
            COMPUTE_JACOBIAN it has one per BLOCK_RANK factors instead, which loops over the steps.

    `sampling_kernel` documents the other arguments.
    """
    part = tl.program_id(0) % programs_per_split
    split = tl.program_id(0) // programs_per_split % split_count
    row = (tl.program_id(0) // programs_per_split // split_count).to(tl.int64)
    first_rank = part * BLOCK_RANK if COMPUTE_JACOBIAN else 0
    noise_state = noise.load_noise_state(seed_ptr, row_ids_ptr, sobol_directions_ptr, row, row_id_mode, quad_index_bits)
    zeros = tl.zeros([BLOCK_POSITIONS, 4 * BLOCK_QUADS], tl.float32)
    for step in tl.range(steps_per_program, disable_licm=True):
        first_quad = (step if COMPUTE_JACOBIAN else part) * BLOCK_QUADS
        sample = 4 * first_quad + noise.get_column_samples(BLOCK_QUADS)
        quad = first_quad + tl.arange(0, BLOCK_QUADS)[None, :]
        sampler = (diag_ptr, factors_ptr, noise_state, quad, R, first_rank, scale)
        has_weight = row >= 0
        if COMPUTE_JACOBIAN:
            sample_weights = tl.load(samples_ptr + row * S + sample, mask=sample < S, other=0.0).to(tl.float32)
            has_weight = tl.max(tl.where(sample_weights < _NEGLIGIBLE_WEIGHT, 0, 1)) != 0  # true for NaN
        if has_weight:
            log_likelihoods = tl.zeros([1, 4 * BLOCK_QUADS], tl.float64)
            for tile in tl.range(tiles_per_split, disable_licm=True):
                position = (split * tiles_per_split + tile) * BLOCK_POSITIONS + tl.arange(0, BLOCK_POSITIONS)[:, None]
                positions, parameters, constant_losses = _load_positions(
                    (loc_ptr, target_ptr, weight_ptr), row, position, (P, C), scale, HAS_SOFTMAX
                )
                first_entry, mask = positions[0], positions[2]

                # 1. The log-likelihood. For a softmax it is Σ m·u - Σ m · log₂ Σ 2ᵘ, with a running maximum.
                if HAS_SOFTMAX:
                    maximum, total, weighted_noise = zeros + fm.LOG_ZERO, zeros, zeros
                    for c in tl.range(C, disable_licm=True):
                        logit_noise = _draw_class(
                            sampler, positions, c, SOBOL, DISTRIBUTION, HAS_RANK_LOOP, BLOCK_RANK
                        )[0]
                        u = rows.load_loc(loc_ptr + first_entry + c, mask, parameters[0], scale) + logit_noise
                        smaller_exponential = tl.exp2(-tl.abs(u - maximum))
                        total = tl.where(u > maximum, total * smaller_exponential + 1, total + smaller_exponential)
                        maximum = tl.maximum(maximum, u)
                        weighted_noise += tl.load(target_ptr + first_entry + c, mask=mask, other=0.0) * logit_noise
                if not COMPUTE_JACOBIAN:
                    if HAS_SOFTMAX:  # the approximate logarithm has no relative precision for a confident position
                        terms = weighted_noise - parameters[1] * maximum - parameters[1] * tl.log2(total)
                    else:
                        logit_noise = _draw_class(
                            sampler, positions, 0, SOBOL, DISTRIBUTION, HAS_RANK_LOOP, BLOCK_RANK
                        )[0]
                        terms = links.evaluate_labels(logit_noise, parameters)[0]
                    log_likelihoods += tl.sum(terms, 0, keep_dims=True).to(tl.float64)
                    log_likelihoods -= tl.sum(constant_losses).to(tl.float64)

                # 2. The gradient. No other program writes these elements.
                if COMPUTE_JACOBIAN:
                    for c in tl.range(C, disable_licm=True):
                        drawn = _draw_class(sampler, positions, c, SOBOL, DISTRIBUTION, HAS_RANK_LOOP, BLOCK_RANK)
                        if HAS_SOFTMAX:
                            bias = rows.load_loc(loc_ptr + first_entry + c, mask, parameters[0], scale)
                            derivative = tl.exp2(bias + drawn[0] - maximum) * (parameters[1] / total)
                            derivative -= tl.load(target_ptr + first_entry + c, mask=mask, other=0.0)
                        else:
                            derivative = -links.evaluate_labels(drawn[0], parameters)[1]
                        gradient = derivative * (sample_weights * jacobian_scale)
                        entry_ptr = jacobian_ptr + (first_entry + c) * (2 + R)
                        _add_moments(entry_ptr, mask, gradient, drawn, first_rank, R, BLOCK_RANK)
            if not COMPUTE_JACOBIAN:
                tl.store(samples_ptr + (row * split_count + split) * S + sample, log_likelihoods, mask=sample < S)


@triton.jit
def _add_moments(
    entry_ptr: tl.tensor,
    mask: tl.tensor,
    gradient: tl.tensor,
    drawn: tl.tuple,
    first_rank: tl.tensor,
    R: tl.tensor,
    BLOCK_RANK: tl.constexpr,
) -> None:
    """Add Σ_s gradient · (1, ε_C, ε_R) to each entry's Jacobian. `drawn` is from `_draw_class`."""
    rank = first_rank + tl.arange(0, BLOCK_RANK)[None, :]
    scalar_mask, rank_mask = tl.where(mask, first_rank, 1) == 0, mask & (rank < R)
    previous = (
        tl.load(entry_ptr, mask=scalar_mask, other=0.0),
        tl.load(entry_ptr + 1, mask=scalar_mask, other=0.0),
        tl.load(entry_ptr + 2 + rank, mask=rank_mask, other=0.0),
    )
    moments = sums.accumulate_gradients(previous, gradient, drawn[1], drawn[2], 0, True)
    # An element may be loaded by several threads and stored by another, in this step and in the next.
    tl.debug_barrier()
    tl.store(entry_ptr, moments[0], mask=scalar_mask)
    tl.store(entry_ptr + 1, moments[1], mask=scalar_mask)
    tl.store(entry_ptr + 2 + rank, moments[2], mask=rank_mask)
    tl.debug_barrier()
