"""A simulated CUDA device for torch's CPU build, so that the code's CUDA branches run in the tests.

It shows that tensors are on the right device, and where the host would wait. It shows nothing about speed, real
kernels, streams, CUDA graphs or DeepSpeed.
"""
