"""Exports a trained ResNet-18 from PyTorch, runs it with Kernwright, and compares the answer with onnxruntime's.

    pip install 'kernwright[onnx]' onnxruntime torch onnxscript huggingface_hub safetensors
    python examples/resnet18.py

The first run downloads the weights, 47 MB, from Hugging Face.
"""

import sys
import tempfile
from collections import OrderedDict
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import nn

import kernwright


def conv(inputs, outputs, kernel, stride=1):
    return nn.Conv2d(inputs, outputs, kernel, stride, padding=kernel // 2, bias=False)


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = conv(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = conv(outputs, outputs, 3), nn.BatchNorm2d(outputs)
        shortcut = [conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def forward(self, x):
        y = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu()


def resnet18():
    """The layers have the names that they have in the file of weights."""
    layers = OrderedDict(conv1=conv(3, 64, 7, 2), bn1=nn.BatchNorm2d(64), relu=nn.ReLU(), pool=nn.MaxPool2d(3, 2, 1))
    for number, (inputs, outputs) in enumerate(pairwise([64, 64, 128, 256, 512]), 1):
        layers[f"layer{number}"] = nn.Sequential(Block(inputs, outputs), Block(outputs, outputs))
    layers.update(mean=nn.AdaptiveAvgPool2d(1), flatten=nn.Flatten(), fc=nn.Linear(512, 1000))
    return nn.Sequential(layers)


network = resnet18().eval()
network.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
x = np.random.default_rng(0).standard_normal((1, 3, 224, 224), np.float32)

with tempfile.TemporaryDirectory() as folder:
    path = Path(folder) / "resnet18.onnx"
    torch.onnx.export(network, (torch.from_numpy(x),), path, input_names=["input"], verbose=False)
    (logits,) = kernwright.load_onnx(path).run({"input": x})
    (expected,) = onnxruntime.InferenceSession(path).run(None, {"input": x})

error = np.abs(logits - expected).max() / np.ptp(expected)
print(f"Kernwright's top five classes:  {np.argsort(-logits[0])[:5]}")
print(f"onnxruntime's top five classes: {np.argsort(-expected[0])[:5]}")
print(f"Largest difference: {error:.1e} of the output's range")
sys.exit(0 if error <= 1e-4 else 1)
