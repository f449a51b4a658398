"""Embeds sentences of different lengths with all-MiniLM-L6-v2's published ONNX file, and compares with PyTorch.

    pip install 'kernwright[onnx]' torch transformers
    python examples/sentence_embeddings.py

The first run downloads the model twice, as ONNX and for PyTorch, 90 MB each, from Hugging Face.
"""

import sys

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from transformers import AutoModel, AutoTokenizer

import kernwright

ORIGINAL = "sentence-transformers/all-MiniLM-L6-v2"
BATCHES = [
    ["A cat sleeps."],
    ["The kitten is taking a nap on the warm windowsill.", "Interest rates rose again."],
    ["When the central bank met on Thursday, it made borrowing dearer for the third time this year."],
]


def embeddings(states, mask):
    """The mean over each sentence's tokens, at unit length."""
    sums = (states * mask[..., None]).sum(1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


tokenizer, original = AutoTokenizer.from_pretrained(ORIGINAL), AutoModel.from_pretrained(ORIGINAL)
model = kernwright.load_onnx(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))

vectors, errors = [], []
for sentences in BATCHES:
    tokens = tokenizer(sentences, padding=True, return_token_type_ids=True, return_tensors="pt")
    inputs = {name: tensor.numpy() for name, tensor in tokens.items()}
    (states,) = model.run(inputs)  # Each new shape is compiled once, and shares the weights.
    with torch.no_grad():
        expected = original(**tokens).last_hidden_state.numpy()
    errors.append(np.abs(states - expected).max() / np.ptp(expected))
    vectors.extend(embeddings(states, inputs["attention_mask"]))

print(model)
sentences, similarity = [own for batch in BATCHES for own in batch], np.inner(vectors, vectors)
for sentence, row in zip(sentences, similarity - 2 * np.eye(len(sentences)), strict=True):
    print(f"{sentence}\n    is closest, at {row.max():.2f}, to: {sentences[row.argmax()]}")
print(f"Largest difference from PyTorch: {max(errors):.1e} of the output's range")
sys.exit(0 if max(errors) <= 1e-4 else 1)
