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


class EngineStoppedError(MlcspecError):
    """The engine was closed or has died, so no request can finish."""
