"""Diffusion recovery likelihood (Gao, Song, Poole, Wu and Kingma, 2021, arXiv:2012.08125)."""
