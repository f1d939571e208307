"""Mixed precision."""

import torch

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


def resolve_precision(precision: str, device: torch.device) -> str:
    """Return `precision`, or for "auto" the 16-bit type that `device` multiplies natively, or else "fp32"."""
    if precision != "auto":
        return precision
    if device.type == "cuda":
        return "bf16" if torch.cuda.get_device_capability(device)[0] >= 8 else "fp16"
    return "bf16" if torch.cpu._is_avx512_bf16_supported() else "fp32"


def create_autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    """Return an autocast context, disabled for float32. Its cache is off: each graph replay must cast the weights."""
    return torch.autocast(device.type, dtype, enabled=dtype != torch.float32, cache_enabled=False)
