"""The Hugging Face hub, with its failures put into words."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.file_download import repo_folder_name

from mlcspec.loaders.files.address import Address, HubError
from mlcspec.log import report_progress

_TIMEOUT_S = 10
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EACCES, errno.EROFS)


def list_files(address: Address) -> tuple[str, dict[str, str]]:
    """The commit that the address means now, and a hash for each of its files."""
    with _explaining_failure(address):
        info = huggingface_hub.model_info(
            address.repo, revision=address.revision, files_metadata=True, timeout=_TIMEOUT_S
        )
    commit = info.sha or address.branch
    # Some mirrors list no hashes.
    return commit, {file.rfilename: file.blob_id or commit for file in info.siblings or ()}


def cached(address: Address, name: str) -> Path | None:
    with _explaining_failure(address):
        path = huggingface_hub.try_to_load_from_cache(address.repo, name, revision=address.revision)
    return Path(path) if isinstance(path, str) else None


def cached_snapshot(address: Address) -> Path | None:
    """The folder of what has been fetched from it."""
    with suppress(OSError, ValueError):
        repo = Path(
            constants.HF_HUB_CACHE, repo_folder_name(repo_id=address.repo, repo_type="model")
        )
        ref = repo / "refs" / address.branch
        folder = repo / "snapshots" / (ref.read_text() if ref.is_file() else address.branch)
        return folder if folder.is_dir() else None
    return None


def download(address: Address, commit: str, name: str) -> Path:
    """By commit, so that a push meanwhile cannot mix two models."""
    report_progress("downloading")
    with _explaining_failure(address):
        path = Path(huggingface_hub.hf_hub_download(address.repo, name, revision=commit))
    if address.branch != commit:
        # The cache is REPO/snapshots/COMMIT/NAME. Offline, it goes by REPO/refs/BRANCH, which the
        # library writes only when it fetches by branch.
        ref = path.parents[len(Path(name).parts) + 1] / "refs" / address.branch
        with suppress(OSError):  # it may be read-only
            if not ref.exists() or ref.read_bytes() != commit.encode():
                ref.parent.mkdir(parents=True, exist_ok=True)
                ref.write_text(commit)
    return path


@contextmanager
def _explaining_failure(address: Address) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the transport's errors have classes that vary with the version
        cause = error.__cause__ if isinstance(error, errors.LocalEntryNotFoundError) else None
        raise HubError(_explanation(address, cause or error), address) from error


def _explanation(address: Address, error: BaseException) -> str:
    repo = address.repo
    match error:
        case errors.GatedRepoError():
            return (
                f"{repo} is gated. Accept its terms at https://huggingface.co/{repo}, then run "
                "`hf auth login` or set HF_TOKEN."
            )
        case errors.RevisionNotFoundError():
            return f"{repo} has no branch, tag or commit {address.branch}. Check the spelling."
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"{repo} is neither a folder here nor a model on the Hugging Face hub. Check the "
                "spelling; for a private model, run `hf auth login`."
            )
        case errors.HfHubHTTPError():
            return (
                f"{address} is not a folder here, and the Hugging Face hub answered "
                f"{error.response.status_code} for it. Check the spelling and your access to it."
            )
        case OSError() if error.errno in _DISK_ERRORS:
            return (
                f"Cannot store {repo} in the hub cache: {error.strerror}. "
                "Make room there, or move the cache with HF_HOME."
            )
    return (
        f"{address} is not a folder here, and the Hugging Face hub cannot be reached to fetch it "
        f"({type(error).__name__}). Check the network, or give a folder that holds the model."
    )
