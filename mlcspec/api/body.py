"""What the requests of every API share. Types are checked here, and ranges by the engine."""

import secrets
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import AfterValidator, AliasChoices, BeforeValidator, Field, model_validator

from mlcspec.api.constraints import ConstraintFields
from mlcspec.api.fields import Listed, ModelRequest, RequestObject, Unsupported, unsupported
from mlcspec.api.job import Job, ServedModel
from mlcspec.engine.types import Sampling

_MOST_STOPS = 256  # each is matched on the engine's thread, where other requests wait for it
_MOST_STOP_IDS = 1024  # each answer keeps its own set
# Each API's and other servers' names for one setting. The first that is given counts.
_MAX_TOKENS = AliasChoices(
    *("max_completion_tokens", "max_output_tokens", "n_predict", "max_tokens"),
    *("num_predict", "max_new_tokens"),
)
_MIN_TOKENS = AliasChoices("min_tokens", "min_new_tokens")
_REPETITION_PENALTY = AliasChoices("repetition_penalty", "repeat_penalty")


def _stop_strings(value: Any) -> Any:
    texts = [value] if isinstance(value, str) else value
    return [text for text in texts if text != ""] if isinstance(texts, list) else texts


def _pairs(value: Any) -> Any:
    """Unlike a dict's, a list's check can stop at the first wrong entry."""
    return iter(value.items()) if isinstance(value, Mapping) else value


# To llama.cpp and Ollama, -2 means until the context is full. So does -1 here.
_TokenLimit = Annotated[int, Field(ge=-2), AfterValidator(lambda limit: max(limit, -1))]
_Stops = Annotated[Listed[str], Field(max_length=_MOST_STOPS), BeforeValidator(_stop_strings)]
_Biases = Annotated[Listed[tuple[int, float]], BeforeValidator(_pairs), AfterValidator(dict)]


class DebugConfig(RequestObject):
    ignore_eos: bool = False


class _SamplingFields(RequestObject):
    """Passed to the engine under the same names. None takes the model's default."""

    max_tokens: _TokenLimit | None = Field(None, validation_alias=_MAX_TOKENS)
    min_tokens: int | None = Field(None, validation_alias=_MIN_TOKENS)
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repeat_last_n: int | None = None
    seed: int | None = Field(None, validation_alias=AliasChoices("seed", "random_seed"))
    stop: _Stops | None = Field(None, validation_alias=AliasChoices("stop_sequences", "stop"))
    stop_token_ids: Annotated[Listed[int], Field(max_length=_MOST_STOP_IDS)] = []
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = Field(None, validation_alias=_REPETITION_PENALTY)
    logit_bias: _Biases | None = None
    speculative: bool | None = None
    cache_salt: str | None = None


_OffAtOne = Annotated[None, unsupported(1)]
_OffAtMinusOne = Annotated[None, unsupported(-1)]


class _UnsupportedFields(RequestObject):
    """Other servers' settings that would change the answer. Each passes where it is turned off.

    Those that only tune one of them, such as mirostat_tau, are ignored.
    """

    # vLLM
    allowed_token_ids: Unsupported = None
    bad_words: Unsupported = None
    guided_whitespace_pattern: Unsupported = None
    include_stop_str_in_output: Unsupported = None
    length_penalty: _OffAtOne = None
    logits_processors: Unsupported = None
    prompt_embeds: Unsupported = None
    repetition_detection: Unsupported = None
    structural_tag: Unsupported = None
    truncate_prompt_tokens: Unsupported = None
    use_beam_search: Unsupported = None
    vllm_xargs: Unsupported = None
    # llama.cpp and Ollama
    adaptive_target: _OffAtMinusOne = None
    dry_multiplier: Unsupported = None
    dynatemp_range: Unsupported = None
    grammar_lazy: Unsupported = None
    images: Unsupported = None
    lora: Unsupported = None
    min_keep: _OffAtOne = None
    mirostat: Unsupported = None
    n_indent: Unsupported = None
    samplers: Unsupported = None
    t_max_predict_ms: _OffAtMinusOne = None
    template: Unsupported = None
    tfs_z: _OffAtOne = None
    top_n_sigma: _OffAtMinusOne = None
    typ_p: _OffAtOne = None
    typical_p: _OffAtOne = None
    xtc_probability: Unsupported = None
    # Others
    lora_path: Unsupported = None
    mirostat_mode: Unsupported = None
    moderation: Unsupported = None
    no_repeat_ngram_size: Unsupported = None
    num_beams: _OffAtOne = None
    stop_regex: Unsupported = None
    top_a: Unsupported = None


class Body(ModelRequest, _SamplingFields, ConstraintFields, _UnsupportedFields):
    stream: bool = False
    debug_config: DebugConfig = DebugConfig()
    do_sample: bool = True  # as in transformers, False is greedy at any temperature

    @model_validator(mode="before")
    @classmethod
    def _with_options(cls, given: Any) -> Any:
        """Ollama nests its settings."""
        if not (isinstance(given, dict) and isinstance(options := given.get("options"), dict)):
            return given
        return options | {k: v for k, v in given.items() if k != "options" and v is not None}

    @property
    def answers(self) -> int:
        return 1

    def job(self, model: ServedModel) -> Job:
        """Tokenizes, which may be slow."""
        raise NotImplementedError

    def sampling_fields(self) -> dict[str, Any]:
        fields = {name: getattr(self, name) for name in _SamplingFields.model_fields}
        fields["ignore_eos"] = self.ignore_eos or self.debug_config.ignore_eos
        fields["temperature"] = self.temperature if self.do_sample else 0
        return fields | self.constraint()

    def sampling(self, model: ServedModel) -> Sampling:
        sampling = model.sampling(**self.sampling_fields())
        if sampling.seed is None:  # one for all the answers, so that the one reported repeats them
            return replace(sampling, seed=secrets.randbits(31))
        return sampling
