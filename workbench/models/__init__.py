"""A `source` becomes a plain ONNX graph, its tokenizer and its pooling."""

MASKED = -1e9  # added to the score of a key that must not be seen
