"""Failures that a user can act on. The command line prints them without a traceback."""


class KzooError(Exception):
    """The base class of kzoo's errors, whose messages state the cause and the fix."""


class BackendError(KzooError, ImportError):
    """The requested Keras backend cannot be used."""


class ConfigError(KzooError, ValueError):
    """A field is unknown, or its value is not allowed."""


class DataError(KzooError, ValueError):
    """The data is missing, corrupt, or incompatible with the model."""


class RunError(KzooError, RuntimeError):
    """A run directory or a checkpoint cannot be read or written."""


class WeightsError(KzooError, RuntimeError):
    """Pretrained weights cannot be downloaded or read, or have the wrong checksum."""


class DivergedError(KzooError, RuntimeError):
    """Training diverged and was stopped.

    Attributes:
        is_caused_by_weights: Whether the weights before the last step produced the invalid loss.
    """

    is_caused_by_weights = False
