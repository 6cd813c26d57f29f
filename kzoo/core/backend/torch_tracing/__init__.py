"""Tracing on torch: a function's ATen operations are recorded, and later calls replay them.

A replay runs the same kernels in the same order as eager code, without Keras' and autograd's
Python. `torch.compile` takes minutes on a training step, and `make_fx` takes seconds and freezes
the branches that it sees.
"""
