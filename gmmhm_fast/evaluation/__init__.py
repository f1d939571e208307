"""Metrics, and the use of a trained run: prediction, evaluation and ONNX export."""
