"""The error that fails one request, and no other."""


class RequestError(ValueError):
    """Something is wrong with one prompt, image or setting. The message names cause and cure."""


class PassingFetchError(RequestError):
    """A download failed in a way that another attempt may not."""


class PreprocessingError(RuntimeError):
    """Preparing a prompt raised an unexpected exception. Only that request fails."""


class ModelExecutionError(RuntimeError):
    """The model raised an exception on one request. Only that request fails."""
