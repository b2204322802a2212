"""A simulated CUDA device for torch's CPU build, so that the code's CUDA branches run in the tests.

It shows that tensors are on the right device, where the host would wait, and that CUDA graphs are captured and replayed
by their rules. It shows nothing about speed, real kernels, the order of work between streams, or DeepSpeed.
"""
