"""The error that fails one request, and no other."""


class RequestError(ValueError):
    """Something is wrong with one prompt, image or setting. The message names cause and cure."""


class PassingFetchError(RequestError):
    """A download failed in a way that another attempt may not."""
