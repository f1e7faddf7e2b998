"""A student as an ONNX graph: a front from raw inputs to slots, and a tail from slots on."""
