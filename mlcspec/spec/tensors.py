"""The tensors that each kind of spec implies, in the order in which a forward pass reads them."""

from mlcspec.spec.layers import Listing, TensorSpec, matrix, vector
from mlcspec.spec.model import MTP, TOKEN_ROWS, TOKEN_TABLE, ModelSpec
from mlcspec.spec.vision import LIMITS, Patches


def language_model(spec: ModelSpec) -> Listing:
    if spec.encoder:
        return _encoder(spec)
    listing: Listing = {"embedding": _embedding(spec)}
    if spec.token_width:
        rows = TOKEN_ROWS * (spec.vocab_size or 0)
        listing[TOKEN_TABLE] = matrix(rows, spec.token_width // TOKEN_ROWS)
    listing |= _layers(spec) | {"final_norm": vector(spec.hidden_size)}
    listing["output"] = None if spec.tied_embeddings else _output(spec)
    if spec.mtp:
        listing |= {MTP + name: tensor for name, tensor in spec.own_draft().tensors().items()}
    return listing


def eagle(spec: ModelSpec) -> Listing:
    assert spec.eagle
    return {
        "embedding": _head_embedding(spec),
        "fc": _fc(spec),
        "fc_bias": vector(spec.hidden_size) if spec.eagle.fc_bias else None,
        **_layers(spec),
        "layers.0.attention_norm": None,
        "output": _output(spec) if spec.eagle.own_output else None,
    }


def eagle3(spec: ModelSpec) -> Listing:
    assert spec.eagle
    hidden, count, layers = spec.hidden_size, spec.eagle.feature_count, _layers(spec)
    features = count * spec.eagle.target_hidden_size
    each = vector(spec.eagle.target_hidden_size) if spec.eagle.norm_each_feature else None
    return {
        "embedding": _head_embedding(spec),
        "fc_norm": vector(features, count) if spec.eagle.norm_before_fc else None,
        **{f"fc_norm.{index}": each for index in range(count)},
        "fc": matrix(hidden, features, count),
        "hidden_norm": vector(hidden),
        **layers,
        "layers.0.qkv": matrix(layers["layers.0.qkv"].shape[0], 2 * hidden, 2),
        "final_norm": vector(hidden),
        "output": None if spec.eagle.borrows_output else _output(spec),
    }


def mtp(spec: ModelSpec) -> Listing:
    norm = vector(spec.hidden_size)
    inputs = {"embedding_norm": norm, "hidden_norm": norm, "fc": _fc(spec)}
    return {**inputs, **_layers(spec), "final_norm": norm}


def assistant(spec: ModelSpec) -> Listing:
    assert spec.eagle
    return {
        "fc": _fc(spec),
        **_layers(spec),
        "final_norm": vector(spec.hidden_size),
        "feed_back": matrix(spec.eagle.target_hidden_size, spec.hidden_size),
        "clusters": matrix(spec.eagle.clusters, spec.hidden_size) if spec.eagle.clusters else None,
        "output": _output(spec),
    }


def block_draft(spec: ModelSpec) -> Listing:
    assert spec.block
    block, hidden, count = spec.block, spec.hidden_size, len(spec.block.feature_layers)
    listing: Listing = {
        "embedding": _embedding(spec) if block.own_embedding else None,
        "mask_embedding": vector(hidden) if block.own_mask else None,
        "fc": matrix(hidden, count * hidden, count),
        "hidden_norm": vector(hidden),
        **_layers(spec),
        "final_norm": vector(hidden),
        "output": _output(spec) if block.own_output else None,
    }
    if transition := block.transition:
        rank, reads_token = transition.rank, block.confidence == "state and token"
        listing |= {
            "predecessor_embedding": matrix(spec.vocab_size or 0, rank),
            "selector": matrix(rank, hidden) if transition.candidates else None,
            "successors": matrix(_output(spec).shape[0], rank),
            "predecessor_confidence": matrix(1, rank) if reads_token else None,
        }
    if block.confidence != "none":
        listing |= {"confidence": matrix(1, hidden), "confidence_bias": vector(1)}
    return listing


def medusa(spec: ModelSpec) -> Listing:
    assert spec.medusa
    hidden, output = spec.hidden_size, spec.medusa.output
    listing: Listing = {}
    for head in range(spec.medusa.heads):
        for layer in range(spec.medusa.layers):
            listing[f"heads.{head}.{layer}"] = matrix(hidden, hidden)
            listing[f"heads.{head}.{layer}_bias"] = vector(hidden) if spec.medusa.bias else None
        listing[f"heads.{head}.output"] = _output(spec) if output == "per_head" else None
    return listing | {"output": _output(spec) if output == "shared" else None}


def _encoder(spec: ModelSpec) -> Listing:
    assert spec.encoder and spec.decoder
    encoder, hidden, norm = spec.encoder, spec.hidden_size, vector(spec.hidden_size)
    patches = encoder.patches
    ends_normed = patches.final_norm if patches else not spec.layers[-1].norms_last
    listing: Listing = {
        **(_patches(spec, patches) if patches else {"embedding": _embedding(spec)}),
        "position_embedding": matrix(encoder.positions, hidden) if encoder.positions else None,
        "segment_embedding": matrix(encoder.segments, hidden) if encoder.segments else None,
        "embedding_norm": norm if encoder.embedding_norm else None,
        **(_clipped_layers(spec) if patches and patches.clipped else _layers(spec)),
        "final_norm": norm if ends_normed else None,
        **encoder.head_tensors(hidden),
    }
    if encoder.embedding_norm:
        listing["layers.0.attention_norm"] = None
    with_biases: Listing = {}
    for name, tensor in listing.items():
        is_biased = spec.decoder.layer_norm and name.endswith("norm")
        with_biases |= dict.fromkeys([name, f"{name}_bias"] if is_biased else [name], tensor)
    return with_biases


def _patches(spec: ModelSpec, patches: Patches) -> Listing:
    """The host reads the last three."""
    hidden = spec.hidden_size
    merged = vector(hidden) if patches.merging == "average" else None
    return {
        "pixels_norm": vector(patches.width) if patches.normed else None,
        "patches": matrix(hidden, patches.width),
        "patches_bias": vector(hidden),
        "patches_norm": vector(hidden) if patches.normed else None,
        "patch_positions": vector(patches.position_count * hidden),
        "merged_shift": merged,
        "merged_scale": merged,
    }


def _clipped_layers(spec: ModelSpec) -> Listing:
    """Each projection has its own limits, so none is joined to another."""
    listing: Listing = {}
    for name, tensor in _layers(spec).items():
        if tensor.role != "matrix":
            listing[name] = tensor
            continue
        at, _, kind = name.rpartition(".")
        parts = {"qkv": ("q", "k", "v"), "gate_up": ("gate", "up")}.get(kind, (kind,))
        shape = tensor.shape[0] // len(parts), tensor.shape[1]
        for part in parts:
            listing[f"{at}.{part}"] = matrix(*shape)
            listing |= {f"{at}.{part}_{n}": vector(shape[axis]) for n, axis in LIMITS.items()}
    return listing


def _embedding(spec: ModelSpec) -> TensorSpec:
    return matrix(spec.vocab_size or 0, spec.hidden_size)


def _head_embedding(spec: ModelSpec) -> TensorSpec | None:
    assert spec.eagle
    borrows = spec.eagle.target_hidden_size == spec.hidden_size and not spec.eagle.own_embedding
    return None if borrows else _embedding(spec)


def _output(spec: ModelSpec) -> TensorSpec:
    return matrix(spec.draft_vocab_size or spec.vocab_size or 0, spec.hidden_size)


def _fc(spec: ModelSpec) -> TensorSpec:
    """It reads an embedding and a state, side by side."""
    assert spec.eagle
    return matrix(spec.hidden_size, 2 * spec.eagle.target_hidden_size, 2)


def _layers(spec: ModelSpec) -> dict[str, TensorSpec]:
    return {
        f"layers.{index}.{name}": tensor
        for index, layer in enumerate(spec.layers)
        for name, tensor in layer.tensors(spec.hidden_size).items()
    }
