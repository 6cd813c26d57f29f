"""Convolution algorithms and compiler workarounds for CPUs."""
