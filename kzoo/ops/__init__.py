"""Tensor operations that several families use."""
