"""What to tell someone who brings a model in another format than ONNX."""

from pathlib import PurePath

_FROM_TENSORFLOW = "python -m tf2onnx.convert {} --output model.onnx"
_CONVERSIONS = {
    ".tflite": _FROM_TENSORFLOW.format("--tflite FILE"),
    ".pb": _FROM_TENSORFLOW.format("--saved-model FOLDER"),
    **dict.fromkeys((".h5", ".keras"), 'model.export("model.onnx", format="onnx") in Keras'),
    **dict.fromkeys((".pt", ".pth", ".pt2"), 'torch.onnx.export(model, inputs, "model.onnx")'),
    ".safetensors": "optimum-cli export onnx --model FOLDER OUTPUT",
}
#: A file with one of these is meant as a model, and not as an operator or a workload.
MODEL_SUFFIXES = (".onnx", *_CONVERSIONS)


def why_not_onnx(name: str, content: bytes) -> str:
    """For a file that ONNX's parser has refused."""
    suffix = ".tflite" if content[4:8] == b"TFL3" else PurePath(name).suffix.lower()
    if content.startswith(b"version https://git-lfs"):
        return f"{name} is not an ONNX model, or is truncated to Git LFS's pointer. Fetch it with: git lfs pull"
    if suffix in _CONVERSIONS:
        return f"{name} is not an ONNX model. Convert it to one first, with: {_CONVERSIONS[suffix]}"
    return f"{name} is not an ONNX model, or is truncated or damaged"
