"""Which of a folder's or a repository's GGUF files is the model, going by their names."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath

from mlcspec.errors import MlcspecError

MAGIC, SUFFIX = b"GGUF", ".gguf"

_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_COMPANION = re.compile("mmproj|imatrix|(^|/)(mtp|dflash|dspark|eagle3)-", re.IGNORECASE)
_NOT_A_NAME = re.compile(r"mmproj|model|\.gguf$|(?<![a-z\d])(b?fp?(16|32)|i?q\d\w*)")
_USUAL_TAGS = ("Q4_K_M", "Q8_0")  # as in llama.cpp


def is_gguf(name: str) -> bool:
    return name.lower().endswith(SUFFIX)


def parts_of(name: str) -> tuple[str, ...]:
    """All the files of a split model, given any one."""
    if not (split := _SPLIT.fullmatch(name)) or not (count := int(split["count"])):
        return (name,)
    ending = f"of-{split['count']}{split['suffix']}"
    return tuple(f"{split['stem']}-{number + 1:05}-{ending}" for number in range(count))


def models_in(names: Collection[str]) -> list[str]:
    """The first file of each. Projectors and their like count only if there is nothing else."""
    firsts = sorted({_first_part(name) for name in names if is_gguf(name)})
    return [name for name in firsts if not _COMPANION.search(name)] or firsts


def mmproj_for(model: str, names: Collection[str]) -> str | None:
    """The file that is named after the model, or else after none. 16-bit floats come first."""

    def words(name: str) -> str:
        return re.sub(r"[\W_]", "", _NOT_A_NAME.sub("", PurePosixPath(name).name.lower()))

    def rank(name: str) -> tuple[int, bool, str]:
        return -len(words(name)), "f16" not in name.lower(), name

    found = (name for name in names if is_gguf(name) and "mmproj" in name.lower() and name != model)
    return min((name for name in found if words(name) in words(model)), key=rank, default=None)


def choose(names: Collection[str], tag: str | None, origin: str) -> tuple[str, ...]:
    """A repository's model. `tag` is a quantization's name, or a file's."""
    models = models_in(names)
    if tag and is_gguf(tag):
        found = [name for name in sorted(names) if tag in (name, PurePosixPath(name).name)]
    elif tag:
        found = _tagged(models, tag)
    else:
        found = next(filter(None, (_tagged(models, usual) for usual in _USUAL_TAGS)), models)
    if found:
        return parts_of(found[0])
    if not models:
        raise MlcspecError(f"{origin} has no GGUF files. Leave :{tag} out.")
    raise MlcspecError(f"{origin} has no {tag}. Choose from {', '.join(models)}.")


def _first_part(name: str) -> str:
    split = _SPLIT.fullmatch(name)
    return f"{split['stem']}-00001-of-{split['count']}{split['suffix']}" if split else name


def _tagged(models: list[str], tag: str) -> list[str]:
    pattern = re.compile(f"(^|[-./]){re.escape(tag)}[-.]", re.IGNORECASE)
    return [name for name in models if pattern.search(name)]
