"""The compiled kernels. Arrays must be contiguous and have the exact dtype; outputs are written in place.

`Backend` in backends/interface.py specifies the Monte Carlo ops. They read `arguments` by field name, and
`sobol_directions` only if `arguments.sobol` is true.
"""

from typing import Any

from numpy.typing import NDArray
from torch import Tensor

from gmmhm_fast.backends.interface import KernelArguments

type Array = Tensor | NDArray[Any]

has_cuda: bool  # whether the CUDA kernels were built

def list_instruction_sets() -> list[str]:
    """Return the instruction sets that this CPU supports, narrowest first."""

def get_instruction_set() -> str:
    """Return the selected instruction set. The default is the widest."""

def select_instruction_set(name: str) -> None: ...
def resample(pixels: Array, windows: Array, gain: Array, bias: Array, output: Array, thread_count: int) -> None: ...
def downsample_area(pixels: Array, extent_y: float, extent_x: float, output: Array) -> None: ...
def align_images(
    first: Array,
    second: Array,
    warps: Array,
    iteration_count: int,
    damping: float,
    correlations: Array,
    overlaps: Array,
    thread_count: int,
) -> None: ...
def exp2(input: Array, output: Array) -> None: ...
def log2(input: Array, output: Array) -> None: ...
def log_softmax(
    arguments: KernelArguments,
    sobol_directions: Array | None,
    thread_count: int,
    active: Array | None,
    log_probs: Array,
    residual: Array,
) -> None: ...
def log_softmax_backward(
    arguments: KernelArguments,
    sobol_directions: Array | None,
    thread_count: int,
    active: Array | None,
    log_probs: Array,
    residual: Array,
    upstream: Array,
    jacobian: Array,
) -> None: ...
def cross_entropy(
    arguments: KernelArguments,
    sobol_directions: Array | None,
    thread_count: int,
    target: Array,
    weight: Array | None,
    ignore_index: int,
    reduction: str,
    loss: Array,
    jacobian: Array | None,
) -> None: ...
def sigmoid_logits(
    arguments: KernelArguments, sobol_directions: Array | None, thread_count: int, logits: Array, jacobian: Array | None
) -> None: ...
def binary_cross_entropy(
    arguments: KernelArguments,
    sobol_directions: Array | None,
    thread_count: int,
    target: Array,
    weight: Array | None,
    reduction: str,
    loss: Array,
    jacobian: Array | None,
) -> None: ...
def joint_binary_cross_entropy(
    arguments: KernelArguments,
    sobol_directions: Array | None,
    thread_count: int,
    target: Array,
    weight: Array,
    reduction: str,
    loss: Array,
    jacobian: Array | None,
) -> None: ...
def joint_cross_entropy(
    arguments: KernelArguments,
    sobol_directions: Array | None,
    thread_count: int,
    masses: Array,
    reduction: str,
    loss: Array,
    jacobian: Array | None,
) -> None: ...
def softmax_variance(
    arguments: KernelArguments, sobol_directions: Array | None, thread_count: int, variance: Array
) -> None: ...
def sigmoid_variance(
    arguments: KernelArguments, sobol_directions: Array | None, thread_count: int, variance: Array
) -> None: ...
def draw_noise(
    arguments: KernelArguments, sobol_directions: Array | None, thread_count: int, noise: Array | None
) -> None: ...
def apply_jacobian(
    jacobian: Array, upstream: Array, grad_loc: Array, grad_diag: Array, grad_factors: Array, thread_count: int
) -> None: ...
def fit_loss_gmm(
    losses: Array,
    groups: Array | None,
    init: Array | None,
    max_iter: int,
    tol: float,
    reg_covar: float,
    weights: Array,
    means: Array,
    variances: Array,
    clean_prob: Array,
    n_iter: Array,
    status: Array,
    thread_count: int,
) -> None: ...
def fit_loss_gmm_cuda(
    losses_ptr: int,
    groups_ptr: int,
    init_ptr: int,
    loss_count: int,
    n_groups: int,
    max_iter: int,
    tol: float,
    reg_covar: float,
    weights_ptr: int,
    means_ptr: int,
    variances_ptr: int,
    clean_prob_ptr: int,
    n_iter_ptr: int,
    status_ptr: int,
    workspace_ptr: int,
    device: int,
    stream: int,
) -> None:
    """Defined only if `has_cuda`. Device pointers and `stream` are integer addresses, with 0 for null."""

def get_cuda_workspace_bytes(loss_count: int, n_groups: int, has_groups: bool) -> int:
    """Defined only if `has_cuda`."""

def run_quadrature(
    loc: Tensor,
    diag: Tensor,
    factors: Tensor,
    temperature: float,
    target: Tensor | None,
    weight: Tensor | None,
    reduction_scale: float,
    values: Tensor,
    jacobian: Tensor | None,
    thread_count: int,
) -> None: ...
