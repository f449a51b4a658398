"""Runs the encoder of a trained Whisper on thirty seconds of sound, and compares the answer with PyTorch's.

    pip install 'kernwright[onnx]' torch transformers onnxscript
    python examples/whisper_encoder.py

The first run downloads the weights, 151 MB, from Hugging Face.
"""

import sys

import numpy as np
import torch
from transformers import WhisperFeatureExtractor, WhisperModel

import kernwright

NAME, RATE = "openai/whisper-tiny", 16_000

# A tone that rises and falls, over a little noise.
time = np.arange(30 * RATE) / RATE
sound = 0.3 * np.sin(2 * np.pi * (440 * time + 100 * np.sin(time))) + np.random.default_rng(0).normal(
    0, 0.01, time.size
)
features = WhisperFeatureExtractor.from_pretrained(NAME)(sound, sampling_rate=RATE, return_tensors="pt").input_features
encoder = WhisperModel.from_pretrained(NAME).encoder.eval()

model = kernwright.load_onnx(torch.onnx.export(encoder, (features,), verbose=False).model_proto)
(states,) = model.run({"input_features": features.numpy()})
with torch.no_grad():
    expected = encoder(features).last_hidden_state.numpy()

error = np.abs(states - expected).max() / np.ptp(expected)
print(model)
print(f"Largest difference from PyTorch: {error:.1e} of the output's range")
sys.exit(0 if error <= 1e-4 else 1)
