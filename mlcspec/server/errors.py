"""Every failure with the status that clients expect, in the shape of the API that was called."""

from starlette.exceptions import HTTPException
from starlette.responses import Response

from mlcspec.api.completions.format import ChatFormat
from mlcspec.api.format import Fault, as_json
from mlcspec.errors import EngineStoppedError, ModelLoadError, RequestError, UnknownModelError
from mlcspec.log import logger
from mlcspec.server.apis import APIS


def fault_of(error: Exception) -> Fault:
    match error:
        case HTTPException():
            return Fault(error.status_code, error.detail, error)
        case UnknownModelError():
            return Fault(404, str(error), error)
        case RequestError():
            return Fault(400, str(error), error)
        case EngineStoppedError() | ModelLoadError():
            return Fault(503, str(error), error)
    logger.error("A request failed.", exc_info=error)
    return Fault(500, f"The request failed: {error!r}. The server's log has more.", error)


def error_response(error: Exception, path: str) -> Response:
    fault, headers = fault_of(error), error.headers if isinstance(error, HTTPException) else None
    api = next((api for route, api in APIS.items() if route in path), ChatFormat)
    return Response(as_json(api.error(fault)), fault.status, headers, "application/json")
