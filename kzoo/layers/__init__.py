"""Layers and layer functions that several families use."""
