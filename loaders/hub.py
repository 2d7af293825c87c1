"""The Hugging Face hub, with its failures put into words."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors

from mlcspec.errors import MlcspecError

_TIMEOUT_S = 10
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


def list_files(repo: str) -> tuple[str, frozenset[str]]:
    """The newest commit and the files in it."""
    with _explaining_failure(repo):
        info = huggingface_hub.model_info(repo, timeout=_TIMEOUT_S)
    return info.sha or "main", frozenset(file.rfilename for file in info.siblings or ())


def cached(repo: str, name: str, revision: str | None = None) -> Path | None:
    with _explaining_failure(repo):
        path = huggingface_hub.try_to_load_from_cache(repo, name, revision=revision)
    return Path(path) if isinstance(path, str) else None


def download(repo: str, name: str) -> Path:
    # By branch and not by commit: only then does the cache record where to look when offline.
    with _explaining_failure(repo):
        return Path(huggingface_hub.hf_hub_download(repo, name))


@contextmanager
def _explaining_failure(repo: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        raise MlcspecError(
            f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run "
            "`hf auth login` or set HF_TOKEN."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise MlcspecError(
            f"{repo} is neither a folder here nor a model on the Hugging Face hub. Check the "
            "spelling; for a private model, run `hf auth login`."
        ) from error
    except errors.HfHubHTTPError as error:
        raise MlcspecError(
            f"{repo} is not a folder here, and the Hugging Face hub answered "
            f"{error.response.status_code} for it. Check the spelling and your access to it."
        ) from error
    except Exception as error:  # the transport's errors, whose classes vary with the hub's version
        if isinstance(error, OSError) and error.errno in _DISK_ERRORS:
            raise MlcspecError(
                f"Cannot store {repo} in the hub cache: {error.strerror}. "
                "Make room there, or move the cache with HF_HOME."
            ) from error
        raise MlcspecError(
            f"{repo} is not a folder here, and the Hugging Face hub cannot be reached to fetch it "
            f"({type(error).__name__}). Check the network, or give a folder that holds the model."
        ) from error
