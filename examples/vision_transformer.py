"""Classifies a photo with a trained ViT-B/16, and compares the answer with PyTorch's.

    pip install 'kernwright[onnx]' torch torchvision transformers onnxscript pillow scikit-image
    python examples/vision_transformer.py [PHOTO]

The first run downloads the weights, 346 MB, from Hugging Face. The default photo is scikit-image's cat, by Stefan
van der Walt (CC0).
"""

import sys

import numpy as np
import skimage.data
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

import kernwright

NAME = "google/vit-base-patch16-224"

photo = Image.open(sys.argv[1]).convert("RGB") if sys.argv[1:] else Image.fromarray(skimage.data.chelsea())
pixels = AutoImageProcessor.from_pretrained(NAME)(photo, return_tensors="pt").pixel_values
network = AutoModelForImageClassification.from_pretrained(NAME).eval()

model = kernwright.load_onnx(torch.onnx.export(network, (pixels,), verbose=False).model_proto)
(logits,) = model.run({"pixel_values": pixels.numpy()})
with torch.no_grad():
    expected = network(pixels).logits.numpy()

error = np.abs(logits - expected).max() / np.ptp(expected)
print(model)
for name, scores in ("Kernwright", logits), ("PyTorch", expected):
    print(f"{name}: {'; '.join(network.config.id2label[label] for label in np.argsort(-scores[0])[:3])}")
print(f"Largest difference: {error:.1e} of the output's range")
sys.exit(0 if error <= 1e-4 else 1)
