"""The CUDA graphs of a step, the kernels in them, and the buffers that they read."""
