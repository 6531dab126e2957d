"""Errors that fail a single request, and the codes that classify them."""

from enum import StrEnum


class ErrorCode(StrEnum):
    """Why a request failed. Batch jobs print and store these values, so do not change them."""

    DOWNLOAD_FAILED = "download failed"
    IMAGE_TOO_LARGE = "image too large"
    INVALID_IMAGE = "damaged or not an image"
    ENCRYPTED_DOCUMENT = "encrypted document"
    INVALID_DOCUMENT = "damaged document"
    DOCUMENT_TOO_LARGE = "document too large"
    INVALID_VIDEO = "damaged or not a video"
    VIDEO_TOO_LARGE = "video too large"
    NO_VIDEO = "model takes no video"
    UNREADABLE_FILE = "file not readable"
    PROMPT_TOO_LONG = "too long"
    EMPTY_CELL = "empty cell"
    INCOMPLETE_JSON = "incomplete JSON"
    MODEL_FAILED = "model or worker failed"
    BAD_PARAMETERS = "bad parameters"


class RequestError(ValueError):
    """A prompt, image or setting is invalid. The message gives the cause and the fix.

    `code` is preserved by `copy.copy` and by pickle.
    """

    def __init__(self, *args: object, code: ErrorCode = ErrorCode.BAD_PARAMETERS) -> None:
        super().__init__(*args)
        self.code = code


class TransientDownloadError(RequestError):
    """A download failed in a way that may pass, such as a timeout or status 503."""


class PreprocessingError(RuntimeError):
    """Preparing a prompt raised an unexpected exception. Only that request fails."""


class ModelExecutionError(RuntimeError):
    """The model raised an exception on one request. Only that request fails."""


def preprocessing_failure(error: Exception) -> Exception:
    """The error that a request gets when preparing its prompt raises `error`."""
    if isinstance(error, RequestError):
        return error
    return PreprocessingError(
        f"The prompt could not be prepared ({type(error).__name__}: {error})."
    )


def error_code(error: BaseException) -> ErrorCode:
    """Classifies the exception of a failed request."""
    if isinstance(error, ModelExecutionError):
        return ErrorCode.MODEL_FAILED
    return error.code if isinstance(error, RequestError) else ErrorCode.BAD_PARAMETERS
