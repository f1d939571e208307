"""`reference.noise` on tiles. A quad is four consecutive samples, which share one Philox counter."""

import math

import triton
import triton.language as tl

from gmmhm_fast.backends.triton import fastmath as fm
from gmmhm_fast.reference.noise import MAX_SOBOL_CHANNELS, SOBOL_BITS

# Values of `row_id_mode`: a row's noise id is its index, its entry in `row_ids_ptr`, or 0 (shared noise).
ROW_INDEX = tl.constexpr(0)
ROW_ID = tl.constexpr(1)
ROW_ZERO = tl.constexpr(2)

# Values of DISTRIBUTION, the distribution of ε_C.
NORMAL = tl.constexpr(0)
LOGISTIC = tl.constexpr(1)
GUMBEL = tl.constexpr(2)
NO_NOISE = tl.constexpr(3)

_TWO_PI = tl.constexpr(2 * math.pi)
_HALF_STEP = tl.constexpr(2.0**-24)  # `mantissa_to_float` is this much below 1 + u
_MAX_FAST_MATH_FACTOR = tl.constexpr(16.0)  # times fast math's error of 5e-7, still a tenth of the tolerance
_DIRECTION_COUNT = tl.constexpr(SOBOL_BITS)
_LAST_CHANNEL = tl.constexpr(MAX_SOBOL_CHANNELS - 1)  # a tile's padding may reach past it
# Φ⁻¹(u) / (u - ½) as a polynomial in √(2 - log₂ u(1 - u)) - 3.5, highest power first: a least-squares fit for
# u down to 2⁻²⁴, within 7e-7, relative.
_QUANTILE_COEFFICIENTS = tl.constexpr(
    (
        *(-7.42905717e-05, 6.89304525e-05, 0.000776630261, -0.00115293794, -0.00285732236, 0.00809585917),
        *(-0.00137546211, -0.0254490219, 0.0585570984, -0.054284085, -0.057436915, 2.7931754, 6.30643412),
    )
)


@triton.jit
def load_noise_state(
    seed_ptr: tl.tensor,
    row_ids_ptr: tl.tensor,
    directions_ptr: tl.tensor,
    row: tl.tensor,
    row_id_mode: tl.tensor,
    quad_index_bits: tl.tensor,
) -> tl.tuple:
    """One row's `noise_state`: (seed, low and high word of the row id, Sobol directions, quad_index_bits)."""
    row_id = tl.load(row_ids_ptr + row, mask=row_id_mode == ROW_ID, other=0) + tl.where(
        row_id_mode == ROW_INDEX, row, 0
    )
    return tl.load(seed_ptr), row_id.to(tl.uint32), (row_id >> 32).to(tl.uint32), directions_ptr, quad_index_bits


@triton.jit
def _run_philox(noise_state: tl.tuple, channel: tl.tensor, quad: tl.tensor) -> tl.tuple:
    """Philox4x32-10. `tl.philox` takes each product's halves with two instructions, where one wide one does."""
    c0, c1, c2, c3 = quad.to(tl.uint32), channel.to(tl.uint32), noise_state[1], noise_state[2]
    k0, k1 = noise_state[0].to(tl.uint32), (noise_state[0] >> 32).to(tl.uint32)
    for _ in tl.static_range(10):
        high0, low0 = fm.multiply_wide(c0, 0xD2511F53)
        high2, low2 = fm.multiply_wide(c2, 0xCD9E8D57)
        c0, c1, c2, c3 = high2 ^ c1 ^ k0, low2, high0 ^ c3 ^ k1, low0
        k0, k1 = k0 + 0x9E3779B9, k1 + 0xBB67AE85
    return c0, c1, c2, c3


@triton.jit
def _apply_box_muller(radius_word: tl.tensor, angle_word: tl.tensor, EXACT: tl.constexpr) -> tl.tuple:
    u = fm.mantissa_to_float(radius_word) - (1 - _HALF_STEP)
    turns = fm.mantissa_to_float(angle_word) - 1.5  # the angle is offset by -π; the negative radius compensates
    if EXACT:
        radius = -fm.sqrt(-2 * tl.log(u))
        cos, sin = fm.compute_exact_cos_sin(2 * (turns + _HALF_STEP))
    else:
        # The approximate logarithm of a u next to 1 can come out above 0, hence the absolute value.
        radius = -fm.sqrt(tl.abs(fm.log2(u) * (2 * fm.LN2)))
        angle = turns * _TWO_PI + _TWO_PI * _HALF_STEP
        cos, sin = fm.cos(angle), fm.sin(angle)
    return radius * cos, radius * sin


@triton.jit
def _words_to_normals(words: tl.tuple, EXACT: tl.constexpr) -> tl.tuple:
    z0, z1 = _apply_box_muller(words[0], words[1], EXACT)
    z2, z3 = _apply_box_muller(words[2], words[3], EXACT)
    return z0, z1, z2, z3


@triton.jit
def _compute_normal_quantile(u: tl.tensor) -> tl.tensor:
    v = fm.sqrt(2 - fm.log2(u * (1 - u))) - 3.5
    ratio = v * _QUANTILE_COEFFICIENTS[0] + _QUANTILE_COEFFICIENTS[1]
    for power in tl.static_range(2, 13):
        ratio = ratio * v + _QUANTILE_COEFFICIENTS[power]
    return (u - 0.5) * ratio


@triton.jit
def _compute_quantile(word: tl.tensor, DISTRIBUTION: tl.constexpr) -> tl.tensor:
    """The quantile function at the uniform value of the word's low 23 bits."""
    u = fm.mantissa_to_float(word) - (1 - _HALF_STEP)
    if DISTRIBUTION == LOGISTIC:
        quantile = (fm.log2(u) - fm.log2(1 - u)) * fm.LN2
    elif DISTRIBUTION == GUMBEL:
        # The approximate logarithm has no relative precision near u = 1, which is the distribution's long tail.
        bits = tl.where(u > 0.5, fm.compute_log2_one_plus((1 - u) * fm.reciprocal(u)), -fm.log2(u))
        quantile = -fm.log2(bits * fm.LN2) * fm.LN2
    else:
        quantile = _compute_normal_quantile(u)
    return quantile


@triton.jit
def _scramble_point(digits: tl.tensor, multiplier: tl.tensor, increment: tl.tensor) -> tl.tensor:
    return fm.reverse_bits(digits.to(tl.uint32) * multiplier + increment) >> 9


@triton.jit
def _draw_sobol_noise(
    noise_state: tl.tuple, channel: tl.tensor, quad: tl.tensor, DISTRIBUTION: tl.constexpr
) -> tl.tuple:
    directions_ptr, start = noise_state[3], (tl.minimum(channel, _LAST_CHANNEL) * _DIRECTION_COUNT).to(tl.uint32)
    digits = channel * quad * 0
    for bit in range(noise_state[4]):
        digits ^= tl.load(directions_ptr + (start + bit + 2)) & -(quad >> bit & 1)
    multiplier, increment, _, _ = _run_philox(noise_state, channel, channel * 0)
    multiplier |= 1
    first, second = tl.load(directions_ptr + start), tl.load(directions_ptr + start + 1)
    return (
        _compute_quantile(_scramble_point(digits, multiplier, increment), DISTRIBUTION),
        _compute_quantile(_scramble_point(digits ^ first, multiplier, increment), DISTRIBUTION),
        _compute_quantile(_scramble_point(digits ^ second, multiplier, increment), DISTRIBUTION),
        _compute_quantile(_scramble_point(digits ^ first ^ second, multiplier, increment), DISTRIBUTION),
    )


@triton.jit
def draw_noise(
    noise_state: tl.tuple, channel: tl.tensor, quad: tl.tensor, SOBOL: tl.constexpr, DISTRIBUTION: tl.constexpr
) -> tl.tuple:
    """Four tiles, for samples 4·quad + 0..3. `channel` and `quad` broadcast."""
    if DISTRIBUTION == NO_NOISE:
        tiles: tl.tuple = ((channel * quad * 0).to(tl.float32),) * 4
    elif SOBOL:
        tiles = _draw_sobol_noise(noise_state, channel, quad, DISTRIBUTION)
    elif DISTRIBUTION == NORMAL:
        tiles = _words_to_normals(_run_philox(noise_state, channel, quad), False)
    else:
        tiles = [_compute_quantile(word, DISTRIBUTION) for word in _run_philox(noise_state, channel, quad)]
    return tiles


@triton.jit
def draw_low_rank_normals(
    noise_state: tl.tuple, channels: tl.tuple, quad: tl.tensor, max_factor: tl.tensor, SOBOL: tl.constexpr
) -> tl.tuple:
    """Normal `draw_noise` for each of `channels`, with exact math if `max_factor` would amplify fast math's error."""
    if SOBOL:
        z = [_draw_sobol_noise(noise_state, channel, quad, NORMAL) for channel in channels]
    else:
        words = [_run_philox(noise_state, channel, quad) for channel in channels]
        if max_factor > _MAX_FAST_MATH_FACTOR:
            z = [_words_to_normals(quad_words, True) for quad_words in words]
        else:
            z = [_words_to_normals(quad_words, False) for quad_words in words]
    return z


@triton.jit
def stack_quads(z: tl.tuple, AXIS: tl.constexpr) -> tl.tensor:
    """Four tiles as one, in an order that keeps a quad in one thread under the tensor cores' layout.

    Of Q quads, sample 4q + 2j + i goes to row (2j + i)·Q + q (AXIS 0) or to column 2Q·j + 2q + i (AXIS 1).
    """
    joined = tl.join(tl.join(z[0], z[1]), tl.join(z[2], z[3]))
    if AXIS == 0:
        result = joined.permute(3, 2, 0, 1).reshape(4 * joined.shape[0], joined.shape[1])
    else:
        result = joined.permute(0, 3, 1, 2).reshape(joined.shape[0], 4 * joined.shape[1])
    return result


@triton.jit
def get_column_samples(BLOCK_QUADS: tl.constexpr) -> tl.tensor:
    """The sample [1, 4·BLOCK_QUADS] in each column of `stack_quads` along axis 1."""
    column = tl.arange(0, 4 * BLOCK_QUADS)[None, :]
    return column // 2 % BLOCK_QUADS * 4 + column // (2 * BLOCK_QUADS) * 2 + column % 2
