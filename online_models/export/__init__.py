"""A student as ONNX: a preprocessing graph from raw inputs to slots, then the model graph."""
