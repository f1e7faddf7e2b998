"""Exports a pretrained model to ONNX. It runs as a program, so that PyTorch's memory is freed."""

import sys

import torch
from transformers import AutoModel


def export(folder: str, kind: str, side: str, out: str) -> None:
    model = AutoModel.from_pretrained(
        folder, use_safetensors=True, trust_remote_code=False, dtype=torch.float32
    ).eval()
    inputs, shapes = {"pixel_values": torch.zeros(1, 3, int(side), int(side))}, None
    if kind == "text":
        inputs = {"input_ids": torch.full((1, 8), 5)}
        shapes = {"input_ids": {1: torch.export.Dim.AUTO}}
    torch.onnx.export(model, (), out, kwargs=inputs, dynamic_shapes=shapes, external_data=False)


if __name__ == "__main__":
    export(*sys.argv[1:])
