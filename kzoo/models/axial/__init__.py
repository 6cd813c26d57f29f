"""The Axial Transformer (Ho et al., 2019)."""
