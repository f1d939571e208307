"""Training-mode batch normalisation, fused with a residual addition and a ReLU: y = relu(bn(x) + residual).

A channels-last tensor [N, C, H, W] is a matrix of M = N·H·W rows and C columns. Each direction is two launches on one
grid of (row chunk, channel block) programs. The first writes two partial sums per chunk and channel. In the second,
every program adds up its channels' partial sums in a fixed order, so there are no atomics and results repeat.

The first launch visits the rows in descending order and the second in ascending order: each starts with the rows that
its predecessor left in the L2 cache.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from gmmhm_fast.backends.triton.launch import TRITON_DTYPES, Kernel, ceil_div, to_loop_bound

CHANNEL_MULTIPLE = tl.constexpr(8)  # of C, so that every row starts at an aligned address


class LaunchConfig(NamedTuple):
    block_rows: int
    block_channels: int
    warps: int
    programs: int  # the rows are split into chunks until about this many programs run


CONFIG = LaunchConfig(block_rows=128, block_channels=32, warps=8, programs=264)


@triton.jit
def _get_program_channels(channel_groups: tl.tensor, BLOCK_CHANNELS: tl.constexpr) -> tl.tuple:
    """This program's chunk index, its channel indices [1, BLOCK_CHANNELS], and C."""
    C = channel_groups * CHANNEL_MULTIPLE
    block_count = tl.cdiv(C, BLOCK_CHANNELS)
    channel = tl.program_id(0) % block_count * BLOCK_CHANNELS + tl.arange(0, BLOCK_CHANNELS)[None, :]
    return tl.program_id(0) // block_count, channel, C


@triton.jit
def _get_tile(
    tile_index: tl.tensor, channel: tl.tensor, M: tl.tensor, C: tl.tensor, BLOCK_ROWS: tl.constexpr
) -> tl.tuple:
    """The element offsets [BLOCK_ROWS, BLOCK_CHANNELS] of a row tile, and their mask."""
    row = tile_index * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    return row.to(tl.int64) * C + channel, (row < M) & (channel < C)


@triton.jit
def _store_partial_sums(
    partials_ptr: tl.tensor, first: tl.tensor, second: tl.tensor, chunk: tl.tensor, channel: tl.tensor, C: tl.tensor
) -> None:
    tl.store(partials_ptr + chunk * 2 * C + channel, tl.sum(first, 0, keep_dims=True), channel < C)
    tl.store(partials_ptr + chunk * 2 * C + C + channel, tl.sum(second, 0, keep_dims=True), channel < C)


@triton.jit
def _reduce_partial_sums(
    partials_ptr: tl.tensor, chunks: tl.tensor, channel: tl.tensor, C: tl.tensor, BLOCK_ROWS: tl.constexpr
) -> tl.tuple:
    first = tl.zeros([BLOCK_ROWS, channel.shape[1]], tl.float32)
    second = first
    for start in range(0, chunks, BLOCK_ROWS):
        chunk = start + tl.arange(0, BLOCK_ROWS)[:, None]
        mask = (chunk < chunks) & (channel < C)
        first += tl.load(partials_ptr + chunk * 2 * C + channel, mask, 0.0)
        second += tl.load(partials_ptr + chunk * 2 * C + C + channel, mask, 0.0)
    return tl.sum(first, 0, keep_dims=True), tl.sum(second, 0, keep_dims=True)


@triton.jit
def _load_float32(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, 0.0).to(tl.float32)


@triton.jit
def statistics_kernel(
    x_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    M: tl.int32,
    channel_groups: tl.int32,
    chunks: tl.int32,
    steps: tl.int32,
    DTYPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Σ d and Σ d² for d = x - x[0]. The offset keeps a large mean from cancelling the variance.

    Args:
        x_ptr: The input [M, C], of DTYPE.
        partials_ptr: The output, float32 [chunks, 2, C].
        channel_groups: C / CHANNEL_MULTIPLE, from which the compiler infers that rows are aligned.
        chunks, steps: The partition of the rows: a program handles `steps` tiles of BLOCK_ROWS rows, `chunks` apart.
    """
    chunk, channel, C = _get_program_channels(channel_groups, BLOCK_CHANNELS)
    origin = _load_float32(x_ptr + channel, channel < C)
    total = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    squares = total
    for step in range(steps):
        offset, mask = _get_tile((steps - 1 - step) * chunks + chunk, channel, M, C, BLOCK_ROWS)
        deviation = tl.where(mask, _load_float32(x_ptr + offset, mask) - origin, 0.0)
        total += deviation
        squares += deviation * deviation
    _store_partial_sums(partials_ptr, total, squares, chunk, channel, C)


@triton.jit
def normalize_kernel(
    x_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    running_mean_ptr: tl.tensor,
    running_var_ptr: tl.tensor,
    batch_count_ptr: tl.tensor,
    y_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    momentum: tl.float32,
    eps: tl.float32,
    M: tl.int32,
    channel_groups: tl.int32,
    chunks: tl.int32,
    steps: tl.int32,
    RESIDUAL: tl.constexpr,
    RELU: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Write y. Chunk 0 also writes the batch statistics and updates the running statistics.

    Args:
        residual_ptr: [M, C]. Read with RESIDUAL.
        weight_ptr, bias_ptr, running_mean_ptr, running_var_ptr: The module's tensors, float32 [C].
        batch_count_ptr: The module's `num_batches_tracked`, an int64 scalar.
        y_ptr, statistics_ptr: The outputs: [M, C], and the mean and 1/σ as float32 [2, C].

    `statistics_kernel` documents the other arguments.
    """
    chunk, channel, C = _get_program_channels(channel_groups, BLOCK_CHANNELS)
    valid = channel < C
    origin = _load_float32(x_ptr + channel, valid)
    weight, bias = tl.load(weight_ptr + channel, valid), tl.load(bias_ptr + channel, valid)
    total, squares = _reduce_partial_sums(partials_ptr, chunks, channel, C, BLOCK_ROWS)
    mean = origin + total / M
    variance = tl.abs(squares - total * (total / M)) / M
    inverse_std = tl.rsqrt(variance + eps)
    scale = weight * inverse_std
    for step in range(steps):
        offset, mask = _get_tile(step * chunks + chunk, channel, M, C, BLOCK_ROWS)
        y = (_load_float32(x_ptr + offset, mask) - mean) * scale + bias
        if RESIDUAL:
            y += _load_float32(residual_ptr + offset, mask)
        tl.store(y_ptr + offset, (tl.where(y < 0, 0.0, y) if RELU else y).to(DTYPE), mask)  # NaN stays NaN
    if chunk == 0:
        tl.store(statistics_ptr + channel, mean, valid)
        tl.store(statistics_ptr + C + channel, inverse_std, valid)
        old_mean, old_var = tl.load(running_mean_ptr + channel, valid), tl.load(running_var_ptr + channel, valid)
        tl.debug_barrier()  # several threads hold each channel, and all must load before one stores
        tl.store(running_mean_ptr + channel, old_mean + momentum * (mean - old_mean), valid)
        tl.store(running_var_ptr + channel, old_var + momentum * (variance * M / (M - 1) - old_var), valid)
        if tl.program_id(0) == 0:
            tl.atomic_add(batch_count_ptr, 1, sem="relaxed")


@triton.jit
def _load_channel_parameters(
    statistics_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, channel: tl.tensor, C: tl.tensor
) -> tl.tuple:
    """The mean, 1/σ, weight/σ and bias of each channel."""
    valid = channel < C
    mean, inverse_std = tl.load(statistics_ptr + channel, valid), tl.load(statistics_ptr + C + channel, valid)
    return mean, inverse_std, tl.load(weight_ptr + channel, valid) * inverse_std, tl.load(bias_ptr + channel, valid)


@triton.jit
def gradient_sums_kernel(
    x_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    grad_y_ptr: tl.tensor,
    grad_alias_ptr: tl.tensor,
    y_ptr: tl.tensor,
    grad_residual_ptr: tl.tensor,
    M: tl.int32,
    channel_groups: tl.int32,
    chunks: tl.int32,
    steps: tl.int32,
    RESIDUAL: tl.constexpr,
    RELU: tl.constexpr,
    ALIAS: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """Write Σ g and Σ g (x - mean) to `partials_ptr`, where g is the gradient at the ReLU's input.

    Args:
        grad_y_ptr, grad_alias_ptr: The gradients of y's two copies, [M, C]. The second is read with ALIAS.
        y_ptr: The forward output. Read with RESIDUAL and RELU; without RESIDUAL it is recomputed.
        grad_residual_ptr: The output g, [M, C]. Written with RESIDUAL.

    `normalize_kernel` documents the other arguments.
    """
    chunk, channel, C = _get_program_channels(channel_groups, BLOCK_CHANNELS)
    mean, _, scale, bias = _load_channel_parameters(statistics_ptr, weight_ptr, bias_ptr, channel, C)
    total = tl.zeros([BLOCK_ROWS, BLOCK_CHANNELS], tl.float32)
    products = total
    for step in range(steps):
        offset, mask = _get_tile((steps - 1 - step) * chunks + chunk, channel, M, C, BLOCK_ROWS)
        deviation = _load_float32(x_ptr + offset, mask) - mean
        gradient = _load_float32(grad_y_ptr + offset, mask)
        if ALIAS:
            gradient += _load_float32(grad_alias_ptr + offset, mask)
        if RELU:
            y = _load_float32(y_ptr + offset, mask) if RESIDUAL else deviation * scale + bias
            gradient = tl.where(y <= 0, 0.0, gradient)
        if RESIDUAL:
            tl.store(grad_residual_ptr + offset, gradient.to(DTYPE), mask)
        total += gradient
        products += tl.where(mask, gradient * deviation, 0.0)
    _store_partial_sums(partials_ptr, total, products, chunk, channel, C)


@triton.jit
def input_gradient_kernel(
    x_ptr: tl.tensor,
    partials_ptr: tl.tensor,
    statistics_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    grad_y_ptr: tl.tensor,
    grad_x_ptr: tl.tensor,
    grad_weight_ptr: tl.tensor,
    grad_bias_ptr: tl.tensor,
    M: tl.int32,
    channel_groups: tl.int32,
    chunks: tl.int32,
    steps: tl.int32,
    RELU: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_CHANNELS: tl.constexpr,
) -> None:
    """∂x = weight/σ · (g - mean(g) - (x - mean) · mean(g (x - mean)) / σ²). Chunk 0 writes ∂weight and ∂bias.

    Args:
        grad_y_ptr: With RELU, the gradient at the ReLU's output; otherwise g. [M, C].
        grad_x_ptr, grad_weight_ptr, grad_bias_ptr: The outputs: [M, C], [C] and [C].

    `gradient_sums_kernel` documents the other arguments.
    """
    chunk, channel, C = _get_program_channels(channel_groups, BLOCK_CHANNELS)
    mean, inverse_std, scale, bias = _load_channel_parameters(statistics_ptr, weight_ptr, bias_ptr, channel, C)
    total, products = _reduce_partial_sums(partials_ptr, chunks, channel, C, BLOCK_ROWS)
    if chunk == 0:
        tl.store(grad_weight_ptr + channel, products * inverse_std, channel < C)
        tl.store(grad_bias_ptr + channel, total, channel < C)
    mean_gradient, projection = total / M, products * inverse_std * inverse_std / M
    for step in range(steps):
        offset, mask = _get_tile(step * chunks + chunk, channel, M, C, BLOCK_ROWS)
        deviation = _load_float32(x_ptr + offset, mask) - mean
        gradient = _load_float32(grad_y_ptr + offset, mask)
        if RELU:
            gradient = tl.where(deviation * scale + bias <= 0, 0.0, gradient)
        tl.store(grad_x_ptr + offset, (scale * (gradient - mean_gradient - deviation * projection)).to(DTYPE), mask)


_launch_statistics = Kernel(statistics_kernel, aligned=True)
_launch_normalize = Kernel(normalize_kernel, aligned=True)
_launch_gradient_sums = Kernel(gradient_sums_kernel, aligned=True)
_launch_input_gradient = Kernel(input_gradient_kernel, aligned=True)


def _plan_launches(x: Tensor) -> tuple[int, dict[str, Any]]:
    """The program count for an input [N, C, H, W], and the arguments that all four kernels share."""
    channels = x.shape[1]
    rows, blocks = x.numel() // channels, ceil_div(channels, CONFIG.block_channels)
    tiles = ceil_div(rows, CONFIG.block_rows)
    steps = ceil_div(tiles, max(CONFIG.programs // blocks, 1))
    chunks = ceil_div(tiles, steps)
    return chunks * blocks, {
        "x_ptr": x,
        "partials_ptr": x.new_empty(chunks, 2, channels, dtype=torch.float32),
        "M": rows,
        "channel_groups": channels // CHANNEL_MULTIPLE.value,
        "chunks": to_loop_bound(chunks),
        "steps": to_loop_bound(steps),
        "DTYPE": TRITON_DTYPES[x.dtype],
        "BLOCK_ROWS": CONFIG.block_rows,
        "BLOCK_CHANNELS": CONFIG.block_channels,
    }


def forward(x: Tensor, residual: Tensor | None, module: torch.nn.BatchNorm2d, relu: bool) -> tuple[Tensor, Tensor]:
    """y, and the batch's mean and 1/σ [2, C]. It updates the running statistics of `module`.

    `x` and `residual` are dense, channels-last and of one dtype. The tensors of `module` are float32.
    """
    program_count, common = _plan_launches(x)
    y, statistics = torch.empty_like(x), x.new_empty(2, x.shape[1], dtype=torch.float32)
    _launch_statistics(program_count, common, CONFIG.warps)
    _launch_normalize(
        program_count,
        {
            **common,
            "residual_ptr": x if residual is None else residual,
            "weight_ptr": module.weight,
            "bias_ptr": module.bias,
            "running_mean_ptr": module.running_mean,
            "running_var_ptr": module.running_var,
            "batch_count_ptr": module.num_batches_tracked,
            "y_ptr": y,
            "statistics_ptr": statistics,
            "momentum": float(module.momentum or 0),
            "eps": float(module.eps),
            "RESIDUAL": residual is not None,
            "RELU": relu,
        },
        CONFIG.warps,
    )
    return y, statistics


def backward(
    x: Tensor, parameters: tuple[Tensor, Tensor, Tensor], y: Tensor | None, relu: bool, gradients: list[Tensor]
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """The gradients of x, the residual, the weight and the bias.

    `parameters` is (statistics, weight, bias). `y` is the forward result if it had a residual, else None. `gradients`
    are those of y: one, or with a residual up to two, which the kernel adds.
    """
    statistics, weight, bias = parameters
    program_count, common = _plan_launches(x)
    common.update(statistics_ptr=statistics, weight_ptr=weight, bias_ptr=bias)
    grad_x, grad_weight, grad_bias = torch.empty_like(x), torch.empty_like(weight), torch.empty_like(bias)
    grad_residual = None if y is None else torch.empty_like(x)
    _launch_gradient_sums(
        program_count,
        {
            **common,
            "grad_y_ptr": gradients[0],
            "grad_alias_ptr": gradients[-1],
            "y_ptr": x if y is None else y,
            "grad_residual_ptr": x if grad_residual is None else grad_residual,
            "RESIDUAL": y is not None,
            "RELU": relu,
            "ALIAS": len(gradients) == 2,
        },
        CONFIG.warps,
    )
    _launch_input_gradient(
        program_count,
        {
            **common,
            "grad_y_ptr": gradients[0] if grad_residual is None else grad_residual,
            "grad_x_ptr": grad_x,
            "grad_weight_ptr": grad_weight,
            "grad_bias_ptr": grad_bias,
            "RELU": relu and y is None,
        },
        CONFIG.warps,
    )
    return grad_x, grad_residual, grad_weight, grad_bias
