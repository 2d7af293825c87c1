"""Load a target and its draft on a device, and put the loop together."""

import logging
import shlex
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from mlcspec.engine.devices import self_check
from mlcspec.engine.drafters.base import Drafter, ModelDrafter
from mlcspec.engine.drafters.lookup import Lookup
from mlcspec.engine.drafters.ngrams import Ngrams
from mlcspec.engine.drafters.shortlist import Shortlist
from mlcspec.engine.drafters.translated import TranslatedDrafter
from mlcspec.engine.image_encoder import ImageEncoder
from mlcspec.engine.loop import Loop
from mlcspec.engine.prefixes.disk_cache import DiskPrefixCache
from mlcspec.engine.prefixes.folder import BlockFolder
from mlcspec.engine.scheduler import Scheduler
from mlcspec.engine.setup.limits import Limits
from mlcspec.engine.setup.options import EngineOptions
from mlcspec.engine.sharing import Share
from mlcspec.engine.slots import Slots
from mlcspec.engine.speculation.budget import Budget
from mlcspec.engine.speculation.policy import FixedShape, Policy
from mlcspec.engine.speculation.timing import measure_context_cost, measure_costs, pass_seconds
from mlcspec.errors import MlcspecError
from mlcspec.log import logger
from mlcspec.runtime.device import Device
from mlcspec.runtime.library import Library
from mlcspec.runtime.logits import Columns
from mlcspec.runtime.model import Model
from mlcspec.spec.draft_methods import part
from mlcspec.stages.prepare import Artifact
from mlcspec.text.tokenizer.tokenizer import Tokenizer


def assemble(
    device: Device,
    target: Artifact,
    draft: Artifact | None,
    tokenizer: Tokenizer,
    options: EngineOptions,
    limits: Limits,
    draft_tokenizer: Tokenizer | None = None,
    prefix_folder: BlockFolder | None = None,
    needs_batches: bool = False,
    taps: Sequence[int] = (),
    share: Share | None = None,
) -> Loop:
    """Call on the thread that will run the loop. Each model runs once, so as to fail here.

    `taps` are the layers whose states are kept by slot, where no draft decides that.
    `draft_tokenizer` is given only if it differs from the target's.
    """
    mode, overrides, has_token = options.speculative_mode, options.overrides, tokenizer.has_token
    length, cache_prefixes = overrides.spec_draft_length, options.prefix_cache_mode == "radix"
    library = Library(device, target.library, target.weights.tensors)
    device.enter_thread(overrides.threads)
    result = self_check.check(library, target.weights.tensors)
    report_faults(result, device, target, needs_batches)
    result.restrict(library)
    if result.batches_differ:  # a draft token would take a second row
        draft, mode = None, "disable"
    sizes = limits.sizes if cache_prefixes else replace(limits.sizes, snapshots=0)
    taps = draft.config.spec.tapped_layers(library.spec) if draft else taps
    model = Model(library, limits.slots, taps, sizes)
    columns = model.columns(model.column_ids(has_token))
    pass_seconds(model, columns, 1)  # pages the weights in, or builds kernels
    new_slots = partial(Slots, limits.slots, cache_prefixes, limits.ample_slots)
    slots, max_rows = new_slots(model.caches.hybrid), model.max_rows

    is_joined = mode == "auto" and not length  # a fixed tree is the draft's alone
    looks_up = is_joined or mode == "lookup" or (mode == "auto" and not draft)
    drafters: list[Drafter] = [Lookup()] if looks_up else []
    if is_joined:
        drafters.append(Ngrams(remembers=cache_prefixes))
    drafter: ModelDrafter | None = None
    if draft:
        method = draft.config.spec.method
        drafter_type: type[ModelDrafter] = part(method.drafter)
        draft_library = Library(device, draft.library, draft.weights.tensors, method.in_target)
        result.restrict(draft_library)
        sizes = replace(sizes, window_slots=None)
        draft_model = drafter_type.model_type(draft_library, limits.slots, (), sizes, target=model)
        if draft_tokenizer:
            own_slots = new_slots(draft_model.caches.hybrid)
            tokenizers = tokenizer, draft_tokenizer
            drafter = TranslatedDrafter(draft_model, model, own_slots, tokenizers, cut=not length)
        else:
            shortlist = Shortlist(
                draft_model.lm_head, has_token, cut=drafter_type.shortlists and not length
            )
            drafter = drafter_type(draft_model, model, slots, shortlist)
        drafter.vision = target.config.vision if method.in_target else None
        drafter.time_step()
        drafters.append(drafter)
        max_rows = drafter.max_rows

    policy: Policy
    width, nodes = overrides.spec_tree_width, overrides.spec_tree_nodes
    if length or not drafters:
        length, width = length or 0, width or 1
        nodes = nodes or 1 + length * width
        # A node is verified together with its ancestors, so a deeper one never could be.
        policy = FixedShape(min(length, nodes - 1, max_rows - 1), width, nodes)
        if draft and drafter and logger.isEnabledFor(logging.INFO):  # only the log needs these
            _log_draft(draft, drafter, *_costs(model, columns, drafter, drafter.step_rows))
    else:
        passes, steps = _costs(model, columns, drafter, min(limits.slots, max_rows))
        if draft and drafter:
            _log_draft(draft, drafter, passes, steps)
        policy = Budget(
            passes,
            time.perf_counter,
            draft=steps,
            context=measure_context_cost(model, columns, passes, limits.context),
            depths=3 if draft and draft.config.spec.is_head else 1,
            width=width,
            nodes=nodes,
        )
    running, short_rope = min(limits.requests, max_rows), model.spec.short_rope_context
    scheduler = Scheduler(
        slots, running, limits.prefill_chunk, max_rows, short_rope, model.max_rows
    )
    if prefix_folder and model.spec.is_recurrent:
        logger.warning(
            f"--prefix-cache-dir has no effect: {target.name} has recurrent layers, whose states "
            "are not kept on disk. Its prefixes are cached in memory."
        )
        prefix_folder = None
    disk_cache = DiskPrefixCache(prefix_folder, target, model, slots) if prefix_folder else None
    images = None
    if target.tower:
        reserve = partial((share or Share()).reserve_extra, device)
        images = ImageEncoder(target.tower, library, cache_prefixes, reserve)
        images.draft_sees = bool(drafter and drafter.vision)
    return Loop(model, columns, scheduler, drafters, policy, disk_cache, images)


def _costs(
    model: Model, columns: Columns, drafter: ModelDrafter | None, most_rows: int
) -> tuple[dict[int, float], dict[int, float]]:
    """The seconds of the target's pass and of any draft's step, by rows."""
    passes = measure_costs(model, partial(pass_seconds, model, columns), most_rows)
    return passes, measure_costs(drafter.model, drafter.time_step, most_rows) if drafter else {}


def _log_draft(
    draft: Artifact, drafter: ModelDrafter, passes: dict[int, float], steps: dict[int, float]
) -> None:
    method, rows = draft.config.spec.method, max(n for n in steps if n <= drafter.step_rows)
    step, cost = f"A block of {rows} rows" if rows > 1 else "A step", steps[rows] / passes[1]
    logger.info(
        f"Drafting with {draft.name}, {method.description} (--speculative-mode {method.mode}). "
        f"{step} takes {1e3 * steps[rows]:,.1f} ms, or {cost:.2f} of one of the model's passes."
    )


def report_faults(
    result: self_check.CheckResult, device: Device, target: Artifact, needs_batches: bool
) -> None:
    if not result.faults():
        return
    found = f"{device.name} failed the self-check: {result.faults()}."
    if result.batches_differ and needs_batches:
        raise MlcspecError(found)
    files = [str(target.folder), "--model-lib", str(target.library)]
    command = shlex.join(["mlcspec", "doctor", "--check", *files, "--device", device.label])
    if result.is_wrong:
        raise MlcspecError(
            f"{found} Use another --device, or try a newer driver. To check again: {command}"
        )
    paths = " and ".join(result.faulty_paths)
    remedy = "one row at a time, with no draft" if result.batches_differ else f"without {paths}"
    logger.warning(
        f"{found} It will run {remedy}, which is slower and keeps answers exact. "
        f"Try a newer driver. To check again: {command}"
    )
