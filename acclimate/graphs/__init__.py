"""Reading, rewriting and partitioning ONNX graphs. Requires the `onnx` package, which a base device install omits."""
