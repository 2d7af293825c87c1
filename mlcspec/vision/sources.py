"""From an image part, as any API writes it, to its file's bytes."""

import base64
import os
import re
import stat
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from urllib.parse import unquote, urlsplit

from mlcspec.errors import ImageError
from mlcspec.vision.access import MediaAccess
from mlcspec.vision.decoding import MOST_BYTES, check_bytes

IMAGE_TYPES = ("image", "image_url", "input_image", "image_pil")
_KEYS = ("image_url", "source", "image", "image_pil", "url", "path")  # that hold it, or lead to it
_DATA = re.compile(r"\s{0,200}data:[^,]{0,200}; ?base64,", re.IGNORECASE)
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_ESCAPES = {b"%2B": b"+", b"%2F": b"/", b"%3D": b"=", b"%0D": b"", b"%0A": b""}
_READ = os.O_RDONLY | os.O_NONBLOCK  # opening a pipe would wait for its writer


def is_image(part: object) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def source_of(part: Mapping[str, Any]) -> Any:
    """An address. From Python it may also be a path, bytes or Pillow's image."""
    nested = (part[key] for key in _KEYS if isinstance(part.get(key), Mapping))
    fields = {**part, **next(nested, part)}
    if isinstance(encoded := fields.get("data"), str):
        return encoded if _DATA.match(encoded) else f"data:;base64,{encoded}"
    if fields.get("file_id"):
        raise ImageError("is a stored file, and nothing is stored here. Send it as base64.")
    given = (fields.get(key) for key in _KEYS)
    return next((each for each in given if not isinstance(each, Mapping | None)), None)


def bytes_of(source: object, access: MediaAccess, deadline: float) -> bytes:
    """Text may come from anyone, so `access` applies to it. No request can hold a path object."""
    match source:
        case bytes() | bytearray():
            data = bytes(source)
        case os.PathLike():
            data = read_file(Path(source))
        case str() if header := _DATA.match(source):
            data = _from_base64(source[header.end() :])
        case str() if re.match("https?://", source, re.IGNORECASE):
            from mlcspec.vision.download import download

            data = download(source, access, deadline)
        case str() if re.match("file:", source, re.IGNORECASE):
            data = read_file(*_in_folder(source, access.folder))
        case _:
            raise ImageError(
                "has no address that can be read. Write it as data:image/png;base64,... In "
                "Python, a pathlib.Path, bytes or a Pillow image will also do."
            )
    check_bytes(len(data))
    return data


def _from_base64(text: str) -> bytes:
    """It may be wrapped in lines, lack its padding, or be written for a URL."""
    try:
        letters = text.encode("ascii").translate(_URL_SAFE, delete=b" \t\r\n")
        for escape, letter in _ESCAPES.items() if b"%" in letters else ():
            letters = letters.replace(escape, letter).replace(escape.lower(), letter)
        letters = letters.rstrip(b"=")
        check_bytes(len(letters) * 3 // 4)
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ImageError:
        raise
    except ValueError:
        raise ImageError("is damaged: its data is not valid base64. Encode it again.") from None


def _in_folder(url: str, folder: Path | None) -> tuple[Path, Path]:
    """The file and the folder, with no links. A refusal does not tell whether the file exists."""
    try:
        parts = urlsplit(url)
        if folder and parts.netloc in ("", "localhost") and parts.path.startswith("/"):
            path, root = (Path(os.path.realpath(each)) for each in (unquote(parts.path), folder))
            if path.is_relative_to(root):
                return path, root
    except (ValueError, OSError):
        pass
    raise ImageError(
        "is a file outside any folder that is listed. Send it as a data: address, or name its "
        "folder in --allowed-local-media-path."
    )


def read_file(path: Path, within: Path | None = None) -> bytes:
    """Below `within` it follows no link, as one may have been made since the path was checked."""
    try:
        with ExitStack() as held:
            held.callback(os.close, file := os.open(within or os.path.expanduser(path), _READ))
            for name in path.relative_to(within).parts if within else ():
                held.callback(os.close, file := os.open(name, _READ | os.O_NOFOLLOW, dir_fd=file))
            if not stat.S_ISREG((status := os.fstat(file)).st_mode):
                raise ImageError("is not a regular file. Name an image.")
            check_bytes(status.st_size)
            with open(file, "rb", closefd=False) as reader:
                return reader.read(MOST_BYTES + 1)
    except OSError as error:
        raise ImageError(f"cannot be opened ({error.strerror}). Check its path.") from None
