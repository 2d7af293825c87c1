"""What every format says of a file from a later release. `remedy` makes the file again."""

from pathlib import Path

from pydantic import ValidationError

from mlcspec.errors import MlcspecError


def refuse_newer(path: Path, version: int, newest: int, remedy: str) -> None:
    if version > newest:
        raise MlcspecError(
            f"{path} comes from a newer mlcspec: it has format version {version}, and this one "
            f"reads up to {newest}. Upgrade mlcspec, or run {remedy}."
        )


def refuse_unknown(origin: Path | str, error: ValidationError, remedy: str) -> None:
    """Dropping a setting would run another model than the one that was stored."""
    for fault in error.errors():
        if fault["type"] == "unexpected_keyword_argument":
            raise MlcspecError(
                f"{origin} sets {fault['loc'][-1]}, which this mlcspec does not know. "
                f"Upgrade mlcspec, or run {remedy}."
            ) from None
