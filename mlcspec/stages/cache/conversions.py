"""Checkpoints converted into the cache, as models/ENTRY/VERSION.

A source has an entry for each recipe. A version is named after the source's files and the
revision of the stages. Making a new one removes the others, but for those that are in use.
"""

import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from mlcspec import templates
from mlcspec.artifact.config import CONFIG_NAME, ChatConfig
from mlcspec.artifact.config import FORMAT_VERSION as CONFIG_VERSION
from mlcspec.artifact.layout import NATIVE, Quantization
from mlcspec.artifact.weights import FORMAT_VERSION as WEIGHTS_VERSION
from mlcspec.artifact.weights import WEIGHTS_NAME, Weights
from mlcspec.errors import MlcspecError
from mlcspec.host.builds import idle_days, mark_used
from mlcspec.host.files import (
    Hold,
    cache_dir,
    explaining_failure,
    locked,
    making,
    remove,
    replacing,
    short_digest,
)
from mlcspec.loaders.files.source import Source
from mlcspec.loaders.lora.adapted import local_fingerprint, parts_of
from mlcspec.log import logger
from mlcspec.stages.calibration.texts import AUTO, Calibration
from mlcspec.stages.calibration.unfinished import FOLDER_NAME
from mlcspec.stages.convert_weight import convert_weight, write_tower
from mlcspec.stages.converted import Converted
from mlcspec.stages.gen_config import gen_config
from mlcspec.stages.tower import tower_of
from mlcspec.stages.upgrades import was_calibrated_without_bos
from mlcspec.text.tokenizer.files import TokenizerFiles

# Raise this when a loader, a quantizer or gen_config comes to write something else for the same
# checkpoint. It is no digest of their code, because converting again can take minutes.
REVISION = 2
EDITION = f"{WEIGHTS_VERSION}.{CONFIG_VERSION}.{REVISION}"
# Earlier editions whose weights are kept. Empty this when the weights are what changes.
SAME_WEIGHTS = ("2.2.1", "2.2.2")
FIRST_EDITION = "1.1"
_OFFLINE = "+offline"  # made from the hub's cache, which may lack a file: online, it is made again
RECEIPT_NAME = ".receipt.json"  # written last: where it is from, and the small files' checksums


@dataclass(frozen=True)
class Recipe:
    quantization: Quantization
    calibration: Calibration

    def __post_init__(self) -> None:
        self.calibration.check(self.quantization)

    def __str__(self) -> str:
        return self.quantization.name + self.calibration.suffix(self.quantization)


def cached_conversion(source: Source, recipe: Recipe) -> Converted:
    fingerprint, suffix, outdated = source.fingerprint(), "", None
    # The hub's cache cannot say whether it has all of a commit's files.
    if source.is_offline and (last := last_conversion(source, recipe)):
        if edition_of(last.folder) == EDITION:
            return last
        fingerprint, suffix, outdated = last.folder.name.partition("-")[0], _OFFLINE, last.config
        del last  # while it is held, it cannot be replaced
    wanted = entry_of(source.place, recipe) / f"{fingerprint}-{EDITION}{suffix}"
    try:
        return _open_any(source.name, [wanted]) or _make(source, recipe, wanted, outdated)
    except MlcspecError as error:
        if not (last := last_conversion(source, recipe)):
            raise with_alternatives(error, source, recipe) from None
        logger.warning(f"{error} Meanwhile, an earlier conversion serves: {last.folder}.")
        return last


def last_conversion(source: Source, recipe: Recipe) -> Converted | None:
    """For when the hub does not answer."""
    return _open_any(source.name, _versions(source, recipe))


def last_import(source: Source) -> Converted | None:
    """Likewise, of what came quantized: that keeps its quantization, whatever the default is."""
    if last := last_conversion(source, Recipe(NATIVE, AUTO)):
        return last
    for folder in _versions(source, "*"):
        with suppress(MlcspecError, OSError):
            # Only a folder of MLC-LLM's brings a template into the cache.
            template = ChatConfig.open(folder).conv_template
            is_import = template.roles or template.name not in (None, templates.OWN)
            if is_import and (last := _open_any(source.name, [folder])):
                return last
    return None


def with_alternatives(error: MlcspecError, source: Source, recipe: Recipe) -> MlcspecError:
    """Names the other quantizations of a hub model that would serve. None ever stands in."""
    held = {recipe_of(each.parent) for each in _versions(source, "*") if is_finished(each)}
    flags = (name.replace(".plain", " --calibration none") for name in held - {str(recipe)})
    others = sorted(f"--quantization {each}" for each in flags if "." not in each)
    if not any(part.revision for part in parts_of(source)) or not others:
        return error
    return MlcspecError(f"{error} The cache has no {recipe}, but serves {' or '.join(others)}.")


def edition_of(version: Path) -> str:
    return version.name.partition("-")[2].removesuffix(_OFFLINE)


def recipe_of(entry: Path) -> str:
    parts = re.fullmatch(r".*-([^-]+)-\w+", entry.name)
    return parts[1] if parts else ""


def is_finished(version: Path) -> bool:
    last_written = WEIGHTS_NAME if edition_of(version) == FIRST_EDITION else RECEIPT_NAME
    return os.path.isfile(version / last_written)


def _make(source: Source, recipe: Recipe, folder: Path, earlier: ChatConfig | None) -> Converted:
    """`earlier` is given if the source may be incomplete. It must have all that that one had."""
    entry, quantization = folder.parent, recipe.quantization.name
    with locked(entry), making(folder) as hold, _removed_if_in_vain(folder):
        if made_meanwhile := _open_any(source.name, [folder]):
            return made_meanwhile
        if (folder / RECEIPT_NAME).exists():
            logger.warning(f"{folder} is damaged, and is made again.")
        with explaining_failure(folder):
            has_weights = _clear_but_for_sound_weights(folder)
        for other in set(entry.iterdir()) - {folder}:
            if (other / FOLDER_NAME).exists():  # its source has changed since it was interrupted
                remove(other)
        config = gen_config(source, quantization, folder, standalone=False)
        if earlier and _parts(earlier) - _parts(config):
            raise MlcspecError(
                f"{source.name} needs converting again. {source.advice_if_incomplete}"
            )
        if not (has_weights or _take_over_weights(folder, config, recipe)):
            logger.info(f"Converting {source.name} to {quantization}, once, into {entry}.")
            convert_weight(source, quantization, folder, calibration=recipe.calibration)
        elif config.vision:
            write_tower(tower_of(source, config.spec), source, recipe.quantization, folder)
        receipt = {"source": str(source.place), "checksums": _checksums(folder, config)}
        with replacing(folder / RECEIPT_NAME) as temporary:
            temporary.write_text(json.dumps(receipt))
        for other in set(entry.iterdir()) - {folder}:
            remove(other)
        return Converted.open(source.name, folder, ChatConfig.open(folder), hold)


def _parts(config: ChatConfig) -> set[str | int]:
    return {*config.tokenizer_files, *config.eos_token_id}


@contextmanager
def _removed_if_in_vain(folder: Path) -> Iterator[None]:
    try:
        yield
    finally:
        if not ((folder / WEIGHTS_NAME).exists() or (folder / FOLDER_NAME).exists()):
            shutil.rmtree(folder, ignore_errors=True)
            with suppress(OSError):  # the entry has other versions
                folder.parent.rmdir()


def _take_over_weights(folder: Path, config: ChatConfig, recipe: Recipe) -> bool:
    """From another version of the same files, if converting would give the like again."""
    is_calibrated = recipe.calibration.applies_to(recipe.quantization)
    for other in set(folder.parent.glob(f"{folder.name.partition('-')[0]}-*")) - {folder}:
        edition = edition_of(other)
        if edition not in (EDITION, *SAME_WEIGHTS) or (
            edition != EDITION and is_calibrated and was_calibrated_without_bos(folder, config)
        ):
            continue
        try:
            Converted.open(config.source_name, other, config)
        except MlcspecError:
            continue
        with replacing(folder / WEIGHTS_NAME) as temporary:
            try:
                os.link(other / WEIGHTS_NAME, temporary)
            except OSError:  # some file systems have no links
                shutil.copyfile(other / WEIGHTS_NAME, temporary)
        return True
    return False


def _clear_but_for_sound_weights(folder: Path) -> bool:
    """Whether there were any. They are nearly all of the work, so unfinished ones stay too."""
    kept = FOLDER_NAME
    with suppress(MlcspecError):
        Weights.open(folder)
        kept = WEIGHTS_NAME
    for path in set(folder.iterdir()) - {folder / kept}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return kept == WEIGHTS_NAME


def _open_any(name: str, folders: Iterable[Path]) -> Converted | None:
    """The first that is whole and undamaged."""
    for folder in folders:
        with suppress(MlcspecError, FileNotFoundError, NotADirectoryError):
            hold = Hold(folder)
            if _is_sound(folder, config := ChatConfig.open(folder)):
                model = Converted.open(name, folder, config, hold)
                mark_used(folder)
                return model
    return None


def _is_sound(folder: Path, config: ChatConfig) -> bool:
    """Of the config and the tokenizer. Weights carry their own checksums."""
    checksums = _checksums(folder, config)
    if edition_of(folder) != FIRST_EDITION:
        return checksums == read_receipt(folder).get("checksums")
    if tokenizer := TokenizerFiles.read(Source.find(folder)):  # the first release wrote no receipt
        tokenizer.load()
    return True


def read_receipt(folder: Path) -> dict[str, object]:
    """Empty if there is none that can be read."""
    with suppress(MlcspecError):
        return Source.find(folder).json(RECEIPT_NAME) or {}
    return {}


def _checksums(folder: Path, config: ChatConfig) -> dict[str, int]:
    names = (CONFIG_NAME, *config.tokenizer_files)
    return {name: zlib.crc32((folder / name).read_bytes()) for name in names}


def _versions(source: Source, recipe: Recipe | str) -> list[Path]:
    """This edition's first, and then the most recently used. The recipe "*" stands for any.

    Only those of its folders as they are now, since that is what their owner means.
    """
    entry = entry_of(source.place, recipe)
    found = entry.parent.glob(f"{entry.name}/{local_fingerprint(source)}*")
    return sorted(found, key=lambda folder: (edition_of(folder) != EDITION, idle_days(folder)))


def entry_of(place: str | Path, recipe: Recipe | str) -> Path:
    readable = re.sub(r"[^A-Za-z0-9.]+", "-", Path(place).name)[:60]
    return cache_dir() / "models" / f"{readable}-{recipe}-{short_digest(place)}"
