"""Plan an encoder's memory, load it on a device, and put its loop together."""

from mlcspec.artifact.layout import padded
from mlcspec.engine.devices import self_check
from mlcspec.engine.encoding.loop import EncoderLoop
from mlcspec.engine.setup.assembly import report_faults
from mlcspec.engine.setup.limits import DEFAULT_UTILIZATION, Footprint, Limits
from mlcspec.engine.setup.options import EngineOptions
from mlcspec.engine.sharing import Share
from mlcspec.errors import MlcspecError
from mlcspec.runtime.device import Device
from mlcspec.runtime.encoder import EncoderModel, Text, finished
from mlcspec.runtime.library import Library
from mlcspec.stages.prepare import Artifact

_STATE_COPIES = 3  # of a text's last states: on the device, downloaded, and joined


def plan_encoder(device: Device, model: Artifact, options: EngineOptions, share: Share) -> Limits:
    """Where a text is cut changes its vector, so the length is never fitted to the memory."""
    spec, overrides, rows = model.config.spec, options.overrides, model.manifest.max_rows
    context = overrides.context_window_size or model.config.context_window_size
    if share.engines > 1 and context > (spec.context_size or 0):  # it is meant for the others
        context = model.config.context_window_size
    if context > (spec.context_size or 0):
        raise MlcspecError(
            f"context_window_size is {context}, but {model.name} has only {spec.context_size} "
            "positions. Lower it."
        )
    footprint, slots = Footprint.of(device, [model], taps=0), rows + context
    per_slot = sum(footprint.per_slot) + _STATE_COPIES * 4 * padded(spec.hidden_size)
    size = footprint.weights + footprint.workspace + slots * per_slot
    usable = (overrides.gpu_memory_utilization or DEFAULT_UTILIZATION) * share.free_bytes(device)
    largest = slots * max(footprint.per_slot)
    if size > usable or largest > (device.max_buffer_bytes or largest):
        raise MlcspecError(
            f"{device.name} has too little memory for {model.name}, which takes {size >> 20:,} MiB "
            f"for texts of {context:,} tokens. Free some, or lower context_window_size."
        )
    return Limits(rows, slots, context, rows, memory_bytes=size)


def assemble_encoder(
    device: Device, artifact: Artifact, options: EngineOptions, limits: Limits, needs_batches: bool
) -> EncoderLoop:
    """Call on the thread that will run the loop. The model runs once, so as to fail here."""
    library = Library(device, artifact.library, artifact.weights.tensors)
    device.enter_thread(options.overrides.threads)
    result = self_check.check(library, artifact.weights.tensors)
    report_faults(result, device, artifact, needs_batches)
    result.restrict(library)
    model = EncoderModel(library, limits.slots)
    finished(model.encode([Text([0])]))
    return EncoderLoop(model, limits.slots, limits.context)
