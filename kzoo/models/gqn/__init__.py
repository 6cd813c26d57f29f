"""The Generative Query Network."""
