"""Fused GPU kernels for the BERT-like encoders, which `model.kernels` turns on.

From the bottom up:

- `attention`, `norms` and `adamw` hold the Triton kernels. None adds atomically, so each repeats to the bit.
- `stack` runs an encoder forwards and backwards with them, without autograd. `families` finds its layers.
- `graphs` replays a stack's passes as CUDA graphs, and `passes` offers them to the encoder and to autograd.
- `flat` holds the weights and gradients in one buffer each, and `reducer` adds up a step's gradients there.
- `trial` compares all of that with torch, `choosing` decides whether it is used, and `feature` brings it into a run.
"""
