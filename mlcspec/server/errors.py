"""Every failure in OpenAI's shape, with the status that its clients expect."""

import json
import logging

from starlette.exceptions import HTTPException
from starlette.responses import Response

from mlcspec.errors import ContextLengthError, EngineStoppedError, RequestError

_KINDS = {  # status: (type, code)
    401: ("authentication_error", "invalid_api_key"),
    413: ("invalid_request_error", "request_too_large"),
    429: ("rate_limit_error", "queue_full"),
    500: ("server_error", None),
    503: ("server_error", "engine_stopped"),
}


def error_response(error: Exception) -> Response:
    message, param, headers = str(error), None, None
    match error:
        case HTTPException():
            status, message, headers = error.status_code, error.detail, error.headers
        case RequestError():
            status, param = 400, error.param
        case EngineStoppedError():
            status = 503
        case _:
            status, message = 500, f"The request failed: {error!r}. The server's log has more."
            logging.getLogger("mlcspec").error("A request failed.", exc_info=error)
    kind, code = _KINDS.get(status, ("invalid_request_error", None))
    if isinstance(error, ContextLengthError):
        code = "context_length_exceeded"
    fault = {"message": message, "type": kind, "param": param, "code": code}
    return Response(json.dumps({"error": fault}), status, headers, "application/json")
