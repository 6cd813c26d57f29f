"""The base of every family: configs, the model class, noise and the backend interface."""
