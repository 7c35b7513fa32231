"""Training ONNX models on stock ONNX Runtime."""
