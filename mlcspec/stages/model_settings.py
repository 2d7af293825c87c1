"""How a checkpoint says that it is to generate. What changes the answer is kept, or refused."""

from typing import Any

from mlcspec.artifact.config import CONFIG_NAME, RARE_FIELDS, SAMPLING_FIELDS, without_unset
from mlcspec.errors import MlcspecError
from mlcspec.loaders.encoders.modules import text_settings
from mlcspec.loaders.files.source import Source
from mlcspec.spec.model import ModelSpec

_GENERATION_NAME = "generation_config.json"
# What transformers implements and we do not, each with the value at which it does nothing.
_UNSUPPORTED: dict[str, object] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "dola_layers": None,
    "guidance_scale": 1,
    "min_new_tokens": 0,
    "min_length": 1,
    "no_repeat_ngram_size": 0,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "bad_words_ids": None,
    "begin_suppress_tokens": None,
    "sequence_bias": None,
    "force_words_ids": None,
    "token_healing": False,
    "watermarking_config": None,
}
_UNSUPPORTED_SAMPLING = {"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "top_h": None}


def model_settings(source: Source, spec: ModelSpec) -> dict[str, Any]:
    """Defaults for requests, stop ids and, from a folder of MLC-LLM's, its template and sizes."""
    if spec.encoder:
        return text_settings(source, spec.context_size or 0)
    settings: dict[str, Any] = {"context_window_size": spec.context_size, "eos_token_id": []}
    config, generation = source.json("config.json") or {}, source.json(_GENERATION_NAME)
    for stated in (config.get("text_config"), config, generation):
        fields = without_unset(stated if isinstance(stated, dict) else {})
        settings |= {name: fields[name] for name in SAMPLING_FIELDS if name in fields}
        eos = fields.get("eos_token_id", [])
        settings["eos_token_id"] += eos if isinstance(eos, list) else [eos]
    if not spec.is_head:  # as in transformers, config.json counts where there is no other file
        name, stated = (
            ("config.json", config) if generation is None else (_GENERATION_NAME, generation)
        )
        settings |= _decoding(without_unset(stated), f"{source.name}/{name}")
    # Not its eos_token_id: MLC-LLM writes 2 where it found none, and stops on the template's ids.
    fields = without_unset(source.json(CONFIG_NAME) or {})
    kept = (*SAMPLING_FIELDS, "conv_template", "context_window_size", "prefill_chunk_size")
    return settings | {name: fields[name] for name in kept if name in fields}


def _decoding(stated: dict[str, Any], origin: str) -> dict[str, Any]:
    settings = {name: stated[name] for name in RARE_FIELDS if name in stated}
    # Without do_sample transformers is greedy too. But such a file has made no choice, and
    # clients of OpenAI's API expect a second try to give another answer.
    if (samples := stated.get("do_sample", True)) not in (True, False):
        raise MlcspecError(f"In {origin}, do_sample is {samples!r}. Make it true or false.")
    if not samples:
        settings["temperature"] = 0
    words, suppressed = stated.get("bad_words_ids"), settings.get("suppress_tokens", [])
    if isinstance(words, list) and all(isinstance(word, list) and len(word) == 1 for word in words):
        ends = stated.get("eos_token_id")  # which transformers never bans
        banned = [word for (word,) in words if word not in _as_list(ends)]
        settings["suppress_tokens"] = _as_list(suppressed) + banned
        stated = stated | {"bad_words_ids": None}
    neutral = _UNSUPPORTED | (_UNSUPPORTED_SAMPLING if samples else {})
    if used := [name for name, value in neutral.items() if (stated.get(name) or value) != value]:
        raise MlcspecError(
            f"{origin} sets {' and '.join(used)}, which would change the answers and is not "
            "supported. To do without, delete that from the file; for a model on the hub, first "
            "fetch a copy with `hf download MODEL --local-dir FOLDER`, and give the folder."
        )
    return settings


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
