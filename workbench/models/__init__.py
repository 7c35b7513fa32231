"""A `source` becomes a plain ONNX graph, its tokenizer and its pooling."""
