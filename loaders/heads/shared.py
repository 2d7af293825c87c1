"""What the checkpoints of EAGLE heads and of block drafts have in common."""

from dataclasses import replace

import numpy as np

from mlcspec.errors import MlcspecError
from mlcspec.loaders.checkpoint import Checkpoint, Tensor, Tensors, token_map
from mlcspec.loaders.families.gemma import Gemma4
from mlcspec.loaders.fields import ConfigFields
from mlcspec.spec.limits import LIMITS
from mlcspec.spec.model import Decoder, ModelSpec

OUTPUT = "lm_head.weight"


class Gemma4Layers(Gemma4):
    """As DeepSpec trains them. Its config is the target's, with few changes."""

    unread = (*Gemma4.unread, "is_causal", "num_kv_shared_layers")

    def __init__(self, config: ConfigFields) -> None:
        if config.has("global_head_dim"):  # it reads that, and leaves the target's layers listed
            config = replace(config, values=config.values | {"per_layer_config": None})
        super().__init__(config)

    def decoder(self) -> Decoder:
        return replace(super().decoder(), rolling=False)


def logit_cap(config: ConfigFields) -> float | None:
    key = "final_logit_softcapping"
    return None if config.values.get(key) == 0 else config.optional_number(key)


def layer_ids(config: ConfigFields, key: str, least: int = 0) -> tuple[int, ...]:
    ids, layers = config.values.get(key), range(least, LIMITS["num_hidden_layers"])
    if ids and isinstance(ids, list) and all(index in layers for index in ids):
        return tuple(map(int, ids))
    config.reject(key, "must be a list of layer numbers")
    return ()


def take_token_map(tensors: Tensors, spec: ModelSpec) -> dict[str, Tensor]:
    """For a head with a vocabulary of its own. Its output i is the token i + d2t[i]."""
    assert spec.vocab_size
    tensors.ignore("t2d", r"verifier_(lm_head|norm)\.weight")  # used in training only
    if not (outputs := spec.draft_vocab_size):
        return {}
    if "d2t" not in tensors:
        raise MlcspecError(
            f"{tensors.origin} is {spec.method.description} that scores {outputs} of "
            f"{spec.vocab_size} tokens, but has no d2t tensor to say which. Export it again with "
            "its vocabulary mapping."
        )
    offsets = tensors.take_ids("d2t")
    ids = np.arange(len(offsets)) + offsets
    return {"token_map": token_map(ids, outputs, spec.vocab_size, f"In {tensors.origin}, d2t")}


def finish(
    spec: ModelSpec,
    config: ConfigFields,
    tensors: Tensors,
    taken: dict[str, Tensor],
    embedding: str,
) -> Checkpoint:
    """Adds whichever of the two tables the head has of its own."""
    verifier = config.section("speculators_config").section("verifier")
    stated = config.text("base_model_name_or_path") or config.text("target_model_name_or_path")
    base_model = stated or verifier.text("name_or_path")
    for name, published in (("embedding", embedding), ("output", OUTPUT)):
        if table := spec.tensors().get(name):
            taken[name] = tensors.take(published, *table.shape)
    tensors.check()
    # Nearly always it is a frozen copy of the target's, which shows whose head this is.
    settings = spec.eagle or spec.block
    copy = tensors.arrays[embedding] if settings and settings.own_embedding else None
    return Checkpoint(spec, tuple(config.notes), base_model, taken, copy)
