"""Rewrites ONNX graphs without changing their answers, and records each step."""
