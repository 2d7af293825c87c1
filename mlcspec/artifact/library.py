"""A compiled library: how it describes itself, and the functions that it exports.

M, R and P are counts that vary from call to call; M is at most `max_rows`, and R and D at most
MAX_SCORED. H is the padded hidden size. Indices are int32 and activations float32. `weights` lists
the manifest's `parts`.
`caches` has an int32 [2 * kv_heads, slots, words] tensor for each of `cached_layers`, keys first,
where the words hold a padded head as the manifest's `kv_cache_dtype`. If that is int8, a
[2 * kv_heads, slots, 1] tensor for each follows them all, with the bits of float32 scales. Last are
the states and the replay buffer of each recurrent layer.

`batch` stands for (rows [M, ROW_FIELDS], table, rotations [M, 2 T]), where a row of `rotations` has
the cosines of all T pairs of `rotary_tables`, and then their sines. These follow, where they apply:

    a sliding-window pool  rows and table again, with the slots as those layers number them
    a block draft          rows and table again, if only some layers have a window: for those
    convolutions           places [M]: each row's in its block
    recurrent layers       walks and steps: see recurrence.py
    embeddings by layer    [M, token_width], from the table that the host reads

    embed(tokens [M], weights) -> [M, H]                           if it has an embedding
    follow(drawn, places [M]) -> tokens [M], within its vocabulary               likewise
    project(hidden, picks [R], out_tiles [P], weights) -> [R, 32 P]   if it has an output matrix
    sample(logits [R, 32 P], out_tiles [P], ids, draws [D, DRAW_FIELDS], lists, drawn)   likewise

    llama   forward(x, *batch, taps [n], features [slots, n H], caches, weights) -> [M, H]
    eagle   read(features, slots [M], weights) -> [M, H]
            forward(x, states, picks [M], *batch, caches, weights) -> [M, H]
            finish(hidden, weights) -> [M, H], the final norm, if its target's matrix follows it
    mtp     as eagle, but inside its target's library, as mtp_read and mtp_forward. Its
            `weights` are the parts whose names start with MTP, and its target's are the others
    assistant  as eagle, on its target's caches, and with states as wide as its target's
            feed_back(hidden, weights) -> the next states
            project_clusters, like project, if its outputs lie in clusters
    dflash  read(features, slots [M], *batch, caches, weights), which only fills the caches
            forward(x, scale [H], *batch, caches, weights) -> [M, H]. x is multiplied by scale
            transition(logits, scored [R], hidden, picks [R], tokens [R], weights) -> logits[scored]
                with the bias of a selector or a Markov head, for hidden[picks] after the tokens
            keep_best(logits, drawn, least [R]) -> logits, less those below drawn[least]
            confidence(hidden, picks [R], tokens [R], weights) -> [R, 32], in the first column
            With any of the last three, it has `follow` and `sample` too
    medusa  forward(features, slots [M], weights) -> an [M, H] for each head
            project_0, project_1, ... if each head has its own output matrix

An encoder has other functions. Its layers share one cache, so each needs only the rows of its own
window in `batch`.

    embed(tokens [M], positions [M], segments [M], weights) -> [M, H], less the tables it lacks
    layer_0, layer_1, ...(x, *batch, caches, weights) -> [M, H]. The last ends with any final norm
    keys_0, keys_1, ...   likewise, but only fill the cache. A causal one has none
    head(pooled states [M, padded], weights) -> [M, padded], if it has a head

A vision tower is an encoder with embed(patches [M, padded], positions [M, H], weights) -> [M, H].

If the manifest lists fast paths, an integer follows `weights`: 0 for the plain kernels, and 1 for
those with tensor cores or wide tiles.

A target copies the input of layer taps[j] (the final norm's output, for the layer count) into
block j of `features`, at each row's slot. `ids` has a token for each column of the whole
output matrix. sampling.py describes the other arguments of `sample`.

Formats 1 and 2 lack `follow` and `sample`. They have rank(logits [R, W], ids [W], noise [R, 3],
shape (K,)) -> [R, K, 2], which gives the ids and log-softmax scores of a draw of K tokens from each
row, with no edits, mask or cuts. A row of `noise` is (temperature's bits, key, key).
"""

import platform
import struct
import zlib
from dataclasses import dataclass, field, replace
from itertools import accumulate
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import ConfigDict, TypeAdapter, ValidationError, with_config

from mlcspec.artifact.layout import padded
from mlcspec.artifact.quant_config import QuantConfig
from mlcspec.artifact.recurrence import recurrent_shapes
from mlcspec.artifact.refusals import refuse_newer, refuse_unknown, refuse_unknown_formats
from mlcspec.errors import MlcspecError
from mlcspec.host.cpu import host_features
from mlcspec.spec.layers import Attention, DeltaNet, Rope
from mlcspec.spec.model import ModelSpec

FORMAT_VERSION = 3

# A row writes its key and value to SLOT. It sees SHARED_COUNT slots listed in `table` from SHARED
# on, then BRANCH_COUNT slots from BRANCH on. Its position enters only through `rotations`.
# A row with no branch may have -n for BRANCH: its last n slots lie ahead of it, as in a picture,
# and a window is counted back from the slot before those.
SLOT, SHARED, SHARED_COUNT, BRANCH, BRANCH_COUNT = range(5)
ROW_FIELDS = 5
NO_TOKEN = -1
MAX_RANKED = 32
# The fast paths: two of the kernels, and two of their launches.
TENSOR_CORES, WIDE = "tensor cores", "wide tiles"
GRAPHS, OVERLAP = "graphs", "overlapped kernels"

# The manifest follows the ELF image, so it is read without loading code, and a cut file lacks it.
_TRAILER = struct.Struct("<II8s")  # length, format version, mark
_MARK = b"mlcspec\n"
_CHECKSUM_BYTES = 4  # between the manifest and the trailer, of all that comes before

Shape = tuple[int, int, int]
KvDtype = Literal["float16", "int8"]


def function_name(spec: ModelSpec, name: str) -> str:
    return f"mtp_{name}" if spec.method.in_target else name


class RotaryTable(NamedTuple):
    rope: Rope | None  # None: nothing turns
    pairs: int  # half a head


def tables_of(attention: Attention) -> tuple[RotaryTable, RotaryTable]:
    """For queries, and for keys."""
    rope, pairs = attention.rope, attention.head_dim // 2
    return RotaryTable(rope, pairs), RotaryTable(rope and replace(rope, query_growth=0.0), pairs)


def rotary_tables(spec: ModelSpec) -> dict[RotaryTable, int]:
    """The distinct tables in order of first use, each with the count of pairs before it."""
    tables = dict.fromkeys(table for mixer in spec.attentions for table in tables_of(mixer))
    return dict(zip(tables, accumulate((t.pairs for t in tables), initial=0), strict=False))


def cache_owners(spec: ModelSpec) -> dict[int, int]:
    """For each attention layer, the layer whose cache it reads.

    One that has no keys, and none before it to read, is given a cache that another model filled.
    """
    if spec.encoder:
        return dict.fromkeys(range(len(spec.layers)), 0)
    owners: dict[int, int] = {}
    latest: dict[bool, int] = {}
    for index, layer in enumerate(spec.layers):
        if isinstance(mixer := layer.mixer, Attention):
            if mixer.has_keys or bool(mixer.window) not in latest:
                latest[bool(mixer.window)] = index
            owners[index] = latest[bool(mixer.window)]
    return owners


def cached_layers(spec: ModelSpec) -> dict[int, Attention]:
    owners = cache_owners(spec)
    mixers = zip(owners, spec.attentions, strict=True)
    return {index: mixer for index, mixer in mixers if owners[index] == index}


def lent_caches(lender: ModelSpec, borrower: ModelSpec) -> list[int] | None:
    """Which of a model's caches another's layers read, if it has those that they need."""
    theirs = list(cached_layers(lender).values())
    last = {bool(mixer.window): index for index, mixer in enumerate(theirs)}
    lent = []
    for reader in cached_layers(borrower).values():
        if (index := last.get(bool(reader.window))) is None:
            return None
        writer = theirs[index]
        alike = (writer.kv_heads, writer.head_dim) == (reader.kv_heads, reader.head_dim)
        if not (
            alike
            and lender.has_window_pool == borrower.has_window_pool
            and reader.window <= writer.window + 1
        ):
            return None
        lent.append(index)
    return lent


def cache_words(head_dim: int, dtype: KvDtype) -> int:
    return padded(head_dim) // (4 if dtype == "int8" else 2)


def cache_shapes(
    spec: ModelSpec, slots: int, window_slots: int | None = None, dtype: KvDtype = "float16"
) -> list[Shape]:
    """Of the KV in `caches`. Layers in the sliding-window pool have `window_slots`, if given."""
    window_slots = window_slots if spec.has_window_pool and window_slots is not None else slots
    shapes = [
        (2 * m.kv_heads, window_slots if m.window else slots, cache_words(m.head_dim, dtype))
        for m in cached_layers(spec).values()
    ]
    return shapes + [(heads, count, 1) for heads, count, _ in shapes if dtype == "int8"]


def state_shapes(spec: ModelSpec, states: int, entries: int) -> list[Shape]:
    """Of the rest of `caches`."""
    shapes = []
    for net in (layer.mixer.stored for layer in spec.layers if isinstance(layer.mixer, DeltaNet)):
        state, entry = recurrent_shapes(net.key_dim, net.value_dim, net.taps)
        shapes += [(states, net.value_heads, state), (entries, net.value_heads, entry)]
    return shapes


@dataclass(frozen=True)
class TensorSlice:
    """A slice along a stored tensor's first axis. Devices with small buffers take several."""

    tensor: str
    start: int
    stop: int


@dataclass(frozen=True)
class Kernel:
    """What one block of a GPU kernel takes."""

    name: str
    threads: int
    shared_bytes: int


@with_config(ConfigDict(extra="forbid"))
@dataclass(frozen=True)
class Manifest:
    spec: ModelSpec
    quantization: str
    device: str
    machine: str
    cpu_features: tuple[str, ...]
    arch: tuple[str, ...]
    max_rows: int
    parts: tuple[TensorSlice, ...]
    fast_paths: tuple[str, ...] = ()  # ways to run it besides the plain one
    kernels: tuple[Kernel, ...] = ()
    workspace: dict[str, int] = field(default_factory=dict)  # bytes that each function allocates
    exceptions: dict[str, str] = field(default_factory=dict)  # to `quantization`, by matrix
    kv_cache_dtype: KvDtype = "float16"
    cpu_library_bytes: int = 0  # of a whole library that precedes the manifest, for the self-check
    tower_library_bytes: int = 0  # of its vision tower's, which precedes that

    @property
    def quant_config(self) -> QuantConfig:
        return QuantConfig.find(self.quantization, self.exceptions)

    def append_to(self, library: Path, cpu_library: bytes = b"", tower: bytes = b"") -> None:
        whole = replace(self, cpu_library_bytes=len(cpu_library), tower_library_bytes=len(tower))
        text = TypeAdapter(Manifest).dump_json(whole)
        with library.open("a+b") as file:
            file.write(tower + cpu_library)
            file.seek(0)
            file.write(text + _checksum(file.read() + text, FORMAT_VERSION))
            file.write(_TRAILER.pack(len(text), FORMAT_VERSION, _MARK))

    @staticmethod
    def read(library: Path) -> "Manifest":
        remedy = f"`mlcspec compile MODEL_FOLDER -o {library}`"
        rebuild = f"Build it with {remedy}."
        if not library.is_file():
            raise MlcspecError(f"There is no library at {library}. {rebuild}")
        data = library.read_bytes()
        body, trailer = data[: -_TRAILER.size], data[-_TRAILER.size :]
        length, version, mark = _TRAILER.unpack(trailer.rjust(_TRAILER.size))
        if mark != _MARK or length > len(body):
            raise MlcspecError(
                f"{library} is not a whole mlcspec library: MLC-LLM or another tool compiled "
                f"it, or it was stripped or cut short. {rebuild}"
            )
        refuse_newer(library, version, FORMAT_VERSION, remedy)
        if version > 1:
            body, checksum = body[:-_CHECKSUM_BYTES], body[-_CHECKSUM_BYTES:]
            if checksum != _checksum(body, version):
                raise MlcspecError(f"{library} is damaged: it fails its checksum. {rebuild}")
        try:
            manifest = TypeAdapter(Manifest).validate_json(body[-length:])
        except ValidationError as error:
            refuse_unknown(library, error, remedy)
            raise MlcspecError(f"{library} is damaged. {rebuild}") from None
        refuse_unknown_formats(
            library, (manifest.quantization, *manifest.exceptions.values()), remedy
        )
        return manifest if version > 1 else replace(manifest, workspace=_estimate(manifest))

    @staticmethod
    def cpu_library_in(library: Path) -> bytes:
        """Empty if it holds none."""
        return _before_manifest(library, Manifest.read(library).cpu_library_bytes)

    @staticmethod
    def tower_library_in(library: Path) -> bytes:
        """Likewise."""
        manifest = Manifest.read(library)
        size = manifest.tower_library_bytes
        return _before_manifest(library, size + manifest.cpu_library_bytes)[:size]

    def check_host(self) -> None:
        lacking = [feature for feature in self.cpu_features if feature not in host_features()]
        if self.machine != platform.machine():
            cause = f"is for {self.machine}, but this machine is {platform.machine()}"
        elif lacking:
            cause = f"needs {', '.join(lacking)}, which this CPU lacks"
        else:
            return
        raise MlcspecError(
            f"The library {cause}. Run `mlcspec compile` on this machine, or drop --model-lib."
        )


def _before_manifest(library: Path, size: int) -> bytes:
    data = library.read_bytes()
    length, *_ = _TRAILER.unpack(data[-_TRAILER.size :])
    end = len(data) - _TRAILER.size - _CHECKSUM_BYTES - length
    return data[end - size : end]


def _checksum(data: bytes, version: int) -> bytes:
    """Since version 3 it starts from the version, so that damage to that shows too."""
    return zlib.crc32(data, version if version > 2 else 0).to_bytes(_CHECKSUM_BYTES, "little")


def _estimate(manifest: Manifest) -> dict[str, int]:
    """Version 1 recorded no workspace. Llama-3-8B's `forward` took 21 hidden states a row."""
    spec, row_bytes = manifest.spec, 4 * manifest.max_rows
    outputs = padded(spec.draft_vocab_size or spec.vocab_size or 0)
    return {"forward": 32 * spec.hidden_size * row_bytes, "project": outputs * row_bytes}
