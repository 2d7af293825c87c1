"""The chat page's files. They hold no secret, so they are served without the API key."""

from importlib.resources import files
from pathlib import PurePath

from starlette.responses import Response
from starlette.routing import Route

# Listed here because a machine's own table may call a script text/plain, which browsers refuse.
_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "img-src 'self' data:",  # the user's own pictures
    "connect-src 'self'",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",  # with the next: no string can be parsed as HTML
    "trusted-types 'none'",
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "X-DNS-Prefetch-Control": "off",  # or a link in an answer is looked up without a click
    "Cache-Control": "no-cache",  # scripts from before an upgrade must not meet those from after
}


def page_routes() -> list[Route]:
    """`/` and `/page/NAME`. The page's URLs are all relative, so a proxy may add a prefix."""
    routes = []
    for file in files("mlcspec.server").joinpath("page").iterdir():
        if media_type := _TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/page/{file.name}"
            response = Response(file.read_bytes(), headers=_HEADERS, media_type=media_type)
            routes.append(Route(path, response, methods=["GET"]))
    return routes
