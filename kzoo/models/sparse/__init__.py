"""Sparse training of any network: SAFE, ADMM, GMP and IHT."""
