"""Small videos, and encoders that need no download."""

import av
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image


def write_video(path, pictures, size=(64, 48)):
    """Each picture is a frame. It is a colour's name or an image's path."""
    with av.open(str(path), "w") as video:
        stream = video.add_stream("mpeg4", rate=25)
        stream.width, stream.height = size
        for own in pictures:
            image = Image.new("RGB", size, own) if isinstance(own, str) else Image.open(own)
            video.mux(stream.encode(av.VideoFrame.from_image(image.resize(size))))
        video.mux(stream.encode())
    return path


def colour_encoder(folder):
    """An image's vector is its mean colour."""
    shape = [1, 3, 8, 8]
    graph = helper.make_graph(
        [helper.make_node("Mul", ["pixel_values", "one"], ["states"])],
        "colours",
        [helper.make_tensor_value_info("pixel_values", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("states", TensorProto.FLOAT, shape)],
        [numpy_helper.from_array(np.ones(1, np.float32), "one")],
    )
    folder.mkdir(exist_ok=True)
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    onnx.save(model, folder / "model.onnx")
    (folder / "preprocessor_config.json").write_text('{"image_mean": 0, "image_std": 1}')
    return folder
