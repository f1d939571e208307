"""The only import of ONNX Runtime."""

import os
from typing import Any


def import_onnxruntime() -> Any:
    """Return the module. Its official builds send telemetry to Microsoft unless a variable is set before they load."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    return onnxruntime
