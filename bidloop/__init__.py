"""bidloop: late conversions in, calibrated ONNX models out."""
