"""Errors that users are meant to read: a sentence or two with the cause and the fix."""


class MlcspecError(Exception):
    """Something the user can put right. The command line prints it without a traceback."""


class RequestError(MlcspecError, ValueError):
    """A request that cannot be served as it stands. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class ContextLengthError(RequestError):
    """Has a code of its own in OpenAI's API, on which clients shorten the conversation."""

    def __init__(
        self, message: str, param: str | None = None, sizes: tuple[int, int] | None = None
    ) -> None:
        super().__init__(message, param)
        self.sizes = sizes  # in tokens, if counted: the prompt, and the most that fits


class ImageError(RequestError):
    """One image cannot be read. The message goes on from words that say which, as "is damaged"."""


class EngineStoppedError(MlcspecError):
    """The engine was closed or has died, so no request can finish."""


class UnknownModelError(RequestError):
    """The server has several models, and none by the name that a request gives."""


class ModelLoadError(MlcspecError):
    """One of a server's models cannot be loaded. The others may well be."""


# What a user can put right, though not all of them are raised by us.
USERS_ERRORS = (MlcspecError, OSError, MemoryError)


def sentence(error: BaseException) -> str:
    if isinstance(error, MemoryError):
        return "Out of memory. Close other programs, or use a smaller model or quantization."
    if isinstance(error, OSError) and error.strerror:
        path = error.filename2 or error.filename
        return f"{error.strerror}: {path}." if path else f"{error.strerror}."
    return str(error) if isinstance(error, USERS_ERRORS) else repr(error)
