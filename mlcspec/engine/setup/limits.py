"""How many requests and KV slots an engine has, from its mode, its overrides and free memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from mlcspec.artifact.layout import padded
from mlcspec.artifact.library import cache_shapes
from mlcspec.engine.setup.cache_sizes import KvPool, plan_cache_sizes, recurrent_bytes
from mlcspec.engine.setup.options import EngineOptions
from mlcspec.engine.sharing import Share
from mlcspec.errors import MlcspecError
from mlcspec.log import logger
from mlcspec.runtime.caches.base import CacheSizes
from mlcspec.runtime.device import Device
from mlcspec.runtime.gpu.base import Gpu, Hardware
from mlcspec.spec.model import TOKEN_TABLE
from mlcspec.stages.prepare import Artifact

LOCAL_REQUESTS, LOCAL_TOKENS = 8, 8192
SERVER_REQUESTS = 128
DEFAULT_UTILIZATION = 0.85
RESERVE_BYTES = 128 << 20  # for kernels' code, a round's inputs and the host's own needs
LEAST_SLOTS = 64


@dataclass(frozen=True)
class Limits:
    requests: int
    slots: int
    context: int
    prefill_chunk: int
    ample_slots: int = 0  # what cached prefixes may fill, until longer texts come; 0: all
    sizes: CacheSizes = field(default_factory=CacheSizes)
    memory_bytes: int = 0  # all that the engine takes of its device, with a full KV pool

    def __post_init__(self) -> None:
        assert self.context <= self.slots, "the oldest request must be able to finish alone"


@dataclass(frozen=True)
class Footprint:
    """What the target and its draft need of a device, in bytes."""

    weights: int
    workspace: int
    per_slot: tuple[int, ...]  # for each buffer that grows with the slots

    @staticmethod
    def of(device: Device, models: Sequence[Artifact], taps: int) -> "Footprint":
        """The target is first."""
        files = [model for model in models if not model.config.spec.method.in_target]
        tensors = (item for model in files for item in model.weights.tensors.items())
        weights = sum(tensor.nbytes for name, tensor in tensors if name != TOKEN_TABLE)
        workspace = RESERVE_BYTES + sum(device.workspace_bytes(model.manifest) for model in files)
        caches = [
            4 * math.prod(shape)
            for model in models
            if model.config.spec.method.kv == "own"
            for shape in cache_shapes(model.config.spec, 1, dtype=model.manifest.kv_cache_dtype)
        ]
        tapped = 4 * taps * padded(models[0].config.spec.hidden_size)
        return Footprint(weights, workspace, (*caches, tapped))


def plan_limits(
    device: Device,
    models: Sequence[Artifact],
    taps: int,
    options: EngineOptions,
    share: Share | None = None,
) -> Limits:
    """For a target, then any draft. `taps` counts the target's states that are kept by slot."""
    mode, overrides = options.mode, options.overrides
    config, footprint = models[0].config, Footprint.of(device, models, taps)
    share = share or Share()
    free_bytes, max_buffer_bytes = share.free_bytes(device), device.max_buffer_bytes
    context = overrides.context_window_size or config.context_window_size
    assert context, "only a head has no context of its own"
    if context > (trained := config.spec.context_size or context):
        logger.warning(f"The model is made for {trained} tokens; expect poor text beyond that.")
    batch = config.max_batch_size or SERVER_REQUESTS
    by_mode = {"local": min(LOCAL_REQUESTS, batch), "interactive": 1, "server": batch}
    requests = overrides.max_num_sequence or by_mode[mode]

    utilization = overrides.gpu_memory_utilization or DEFAULT_UTILIZATION
    usable, fixed = int(utilization * free_bytes), footprint.weights + footprint.workspace
    left = max(0, usable - fixed)
    taken = f"{_size(footprint.weights)} of weights and {_size(footprint.workspace)} of workspace"
    specs, is_firm = [model.config.spec for model in models], bool(overrides.max_num_sequence)
    sizes = plan_cache_sizes(specs, requests, is_firm, left, max_buffer_bytes or left)
    requests, pool = sizes.sequences, KvPool(sum(footprint.per_slot))
    if states := recurrent_bytes(specs, sizes):
        left, fixed = max(0, left - states), fixed + states
        taken += f", and {_size(states)} of recurrent states for max_num_sequence={requests}"
    if config.spec.has_window_pool and not options.prefix_cache_dir:  # which saves every slot
        pool = pool.with_windows(models[0].manifest, requests)
    fitting = pool.fitting(left)
    budget = (
        f"{utilization:.0%} of {_size(free_bytes)} free, less {taken}, leaves {_size(left)}: "
        f"{fitting:,} tokens of KV"
    )
    if max_buffer_bytes and (most := max_buffer_bytes // max(footprint.per_slot)) < fitting:
        fitting, budget = most, f"{budget}, of which the device's buffers hold {most:,}"

    wanted, ample = requests * context, 0
    if mode == "local":
        local, ample = _local_pool(device, context, fitting)
        wanted = min(wanted, max(local, overrides.context_window_size or 0))

    if share.engines > 1 and not overrides.gpu_memory_utilization:
        # Whichever others are loaded just now, so that the context is the same at every load.
        equal_part = pool.fitting(max(0, usable // share.engines - fixed))
        wanted = min(wanted, max(equal_part, overrides.context_window_size or LOCAL_TOKENS))

    asked = overrides.max_total_seq_length
    if asked and asked > fitting:
        raise MlcspecError(
            f"max_total_seq_length={asked} needs {_size(pool.size(asked))}, but {budget}. "
            "Lower it, or leave it out to have the pool fitted."
        )
    if not asked and fitting < min(wanted, LEAST_SLOTS):
        raise MlcspecError(
            f"There is too little memory: {budget}. Free some, raise gpu_memory_utilization, or "
            "use a smaller model or quantization."
        )
    slots = asked or min(wanted, fitting)
    chunk = overrides.prefill_chunk_size or config.prefill_chunk_size or context
    if 0 < pool.window_slots < slots:
        sizes = replace(sizes, window_slots=pool.window_slots)
    ample, total = 0 if asked else ample, fixed + pool.size(slots)
    limits = Limits(requests, slots, min(context, slots), chunk, ample, sizes, total)
    logger.info(
        f"Memory: {budget}. The KV pool has {slots:,} ({_size(pool.size(slots))}), for up to "
        f"{requests} requests at once of up to {limits.context:,} tokens."
    )
    return limits


def _local_pool(device: Device, context: int, fitting: int) -> tuple[int, int]:
    """Room for one whole conversation, on a machine that has other work. And its ample slots."""
    if not isinstance(device, Gpu):
        # Memory is taken only as it is written, so room for requests on the side costs nothing.
        return max(LOCAL_TOKENS, 2 * context), max(LOCAL_TOKENS, min(context, fitting // 4))
    # A GPU's pool is taken at once. Where that is the host's memory, half is left to the host.
    most = fitting if device.hardware == Hardware.DISCRETE else fitting // 2
    return max(LOCAL_TOKENS, min(context, most)), 0


def _size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{math.ceil(count / 2**20)} MiB"
