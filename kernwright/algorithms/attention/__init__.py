"""Attention by online softmax: keys pass by in blocks, and the scores never reach memory."""
