"""mlc-chat-config.json: MLC-LLM's field names, plus our format version and the model's spec.

People edit this file. A setting is honoured; a fact about the model must agree with the spec.
"""

import json
import os
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from mlcspec.artifact.layout import FORMATS, find_quantization
from mlcspec.artifact.quant_config import QuantConfig
from mlcspec.artifact.refusals import refuse_newer, refuse_unknown, refuse_unknown_formats
from mlcspec.errors import MlcspecError
from mlcspec.loaders.files.source import Source
from mlcspec.spec.model import ModelSpec
from mlcspec.spec.vision import Vision

CONFIG_NAME = "mlc-chat-config.json"
FORMAT_VERSION = 3
VERSION_FIELD = "mlcspec_format"
# Written only when set.
RARE_FIELDS = ("max_new_tokens", "repeat_last_n", "stop_strings", "suppress_tokens")
_ENCODER_FIELDS = ("prompts", "default_prompt_name", "do_lower_case", "truncate_dim")
_REMEDY = "`mlcspec gen_config` again"


def _not_a_flag(value: Any) -> Any:
    """pydantic would take true for 1, and its strict mode would refuse "0.7" and 128.0."""
    if isinstance(value, bool):
        raise ValueError(f"is {value} (should be a number)")
    return value


_Number = Annotated[float, BeforeValidator(_not_a_flag)]
_Size = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_not_a_flag)]
_QuantizationName = Annotated[str, AfterValidator(lambda name: find_quantization(name).name)]
_FormatName = Annotated[
    str, AfterValidator(lambda name: (FORMATS.get(name) or find_quantization(name)).name)
]
_ONE_OR_MORE = BeforeValidator(lambda some: some if isinstance(some, list | tuple) else [some])
_TokenIds = Annotated[tuple[Annotated[int, Field(ge=0)], ...], _ONE_OR_MORE]
_Stops = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], _ONE_OR_MORE]


class _Fields(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {key: value for key, value in fields.items() if value is not None}


class _TemplateChoice(_Fields):
    name: str | None = None
    system_message: str | None = None
    stop_str: _Stops = ()
    stop_token_ids: _TokenIds = ()
    system_prefix_token_ids: _TokenIds = ()


class TemplateConfig(_TemplateChoice):
    """Names a template or, if it has `roles`, spells one out as MLC-LLM does."""

    system_template: str = "{system_message}"
    add_role_after_system_message: bool = True
    roles: dict[str, str] = Field(default_factory=dict)
    role_templates: dict[str, str] = Field(default_factory=dict)
    messages: tuple[tuple[str, str], ...] = ()
    seps: Annotated[tuple[str, ...], Field(min_length=1)] = ("",)
    role_content_sep: str = ""
    role_empty_sep: str = ""
    strip_reasoning_in_history: bool = False

    @model_validator(mode="after")
    def _markup_needs_roles(self) -> Self:
        markup = self.model_fields_set - _TemplateChoice.model_fields.keys()
        if markup and "assistant" not in self.roles:
            raise ValueError(f"sets {min(markup)}, which needs roles with a user and an assistant")
        return self


class SamplingDefaults(_Fields):
    temperature: _Number = Field(1.0, ge=0, le=100)
    top_p: _Number = Field(1.0, ge=0, le=1)
    top_k: Annotated[int, BeforeValidator(_not_a_flag)] = Field(0, ge=-1)
    min_p: _Number = Field(0.0, ge=0, le=1)
    repetition_penalty: _Number = Field(1.0, ge=0.01, le=100)
    presence_penalty: _Number = Field(0.0, ge=-2, le=2)
    frequency_penalty: _Number = Field(0.0, ge=-2, le=2)


SAMPLING_FIELDS = tuple(SamplingDefaults.model_fields)


class ChatConfig(SamplingDefaults):
    quantization: _QuantizationName
    exceptions: dict[str, _FormatName] = Field(default_factory=dict)  # per-tensor overrides
    context_window_size: int = Field(-1, ge=2, lt=2**31)  # -1 for heads, which follow their target
    prefill_chunk_size: _Size = 8192
    max_batch_size: _Size = 128
    eos_token_id: _TokenIds = ()
    max_new_tokens: _Size | None = None
    repeat_last_n: Annotated[int, Field(ge=-1), BeforeValidator(_not_a_flag)] = -1
    stop_strings: _Stops = ()
    suppress_tokens: _TokenIds = ()
    conv_template: Annotated[
        TemplateConfig, BeforeValidator(lambda c: {"name": c} if isinstance(c, str) else c)
    ] = TemplateConfig()
    tokenizer_files: tuple[str, ...] = ()
    source_name: str = ""
    base_model: str | None = None  # the model that a head was made for
    # An encoder's, as sentence-transformers names them.
    prompts: dict[str, str] = {}
    default_prompt_name: str | None = None
    do_lower_case: bool = False
    truncate_dim: _Size | None = None
    vision: Vision | None = None  # of a model that has a tower
    spec: ModelSpec

    @field_validator("default_prompt_name")
    @classmethod
    def _names_a_prompt(cls, name: str, info: ValidationInfo) -> str:
        if name not in (names := {"query", "document", *info.data.get("prompts", ())}):
            raise ValueError(f"is {name!r} (should be one of {', '.join(sorted(names))})")
        return name

    @property
    def quant_config(self) -> QuantConfig:
        return QuantConfig.find(self.quantization, self.exceptions)

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        return tuple(sorted({*self.eos_token_id, *self.conv_template.stop_token_ids}))

    @property
    def sampling_defaults(self) -> dict[str, Any]:
        limits = {"max_tokens": self.max_new_tokens, "stop": self.stop_strings}
        return {name: getattr(self, name) for name in (*SAMPLING_FIELDS, "repeat_last_n")} | limits

    @classmethod
    def open(cls, location: str | Path) -> "ChatConfig":
        """From the file, or the folder that holds it."""
        path = Path(os.path.expanduser(location))
        path = path / CONFIG_NAME if path.is_dir() else path
        fields = _read_fields(path)
        version = fields.get(VERSION_FIELD)
        if not isinstance(version, int) or version < 1:
            raise MlcspecError(
                f"{path} was not written by mlcspec. Run `mlcspec gen_config` to make one."
            )
        refuse_newer(path, version, FORMAT_VERSION, _REMEDY)
        names = (fields.get("quantization"), *_section(fields, "exceptions").values())
        refuse_unknown_formats(path, names, _REMEDY)
        sizes, spec = (_section(fields, name) for name in ("model_config", "spec"))
        # MLC-LLM keeps some sizes at both levels.
        given = {"context_window_size": spec.get("context_size")} | sizes | without_unset(fields)
        for name in ("context_window_size", "prefill_chunk_size"):
            if name in sizes and sizes[name] != given[name]:
                raise MlcspecError(f"{path} gives {name} two different values. Keep one.")
        config = cls.checked(given, str(path))
        for stated, facts in zip((fields, sizes), config._facts(), strict=True):
            for name, fact in facts.items():
                if stated.get(name) not in (None, fact):
                    raise MlcspecError(
                        f"{name} in {path} is {stated[name]!r}, but it describes the converted "
                        f"model and cannot be changed here. Set it back to {json.dumps(fact)}."
                    )
        return config

    @classmethod
    def checked(cls, fields: dict[str, Any], origin: str) -> "ChatConfig":
        """Names every wrong field at once. `origin` says where the user can mend them."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            refuse_unknown(origin, error, _REMEDY)
            faults = "; ".join(_fault(**problem) for problem in error.errors())
            raise MlcspecError(f"In {origin}, {faults}. Correct that and try again.") from None

    def to_json(self) -> bytes:
        facts, sizes = self._facts()
        rare = (*RARE_FIELDS, *_ENCODER_FIELDS, "vision")
        unset = {n for n in rare if getattr(self, n) == ChatConfig.model_fields[n].default}
        fields = self.model_dump(mode="json", exclude=unset)
        fields["conv_template"] = self.conv_template.model_dump(mode="json", exclude_unset=True)
        fields["model_config"] = sizes | {"max_batch_size": fields.pop("max_batch_size")}
        header = {"version": "0.1.0", VERSION_FIELD: FORMAT_VERSION}
        return json.dumps(header | facts | fields, indent=2).encode() + b"\n"

    def _facts(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """What the spec fixes, under MLC-LLM's names: at the top level, and in model_config."""
        spec = self.spec
        sizes: dict[str, Any] = {"hidden_size": spec.hidden_size, "vocab_size": spec.vocab_size}
        if spec.medusa:
            sizes |= {
                "medusa_num_heads": spec.medusa.heads,
                "medusa_num_layers": spec.medusa.layers,
            }
        mixers = spec.attentions
        if decoder := spec.decoder:  # where layers differ: the first one's sizes, the widest window
            thetas = (mixer.rope.theta for mixer in mixers if mixer.rope)
            sizes |= {
                "intermediate_size": decoder.layers[0].feed.size,
                "num_hidden_layers": len(decoder.layers),
                "num_attention_heads": mixers[0].heads,
                "num_key_value_heads": mixers[0].kv_heads,
                "head_dim": mixers[0].head_dim,
                "rms_norm_eps": decoder.norm_eps,
                "position_embedding_base": max(thetas, default=None),
            }
        facts = {
            "model_type": spec.method.model_type if spec.is_head else spec.family,
            "vocab_size": spec.vocab_size,
            "sliding_window_size": max((mixer.window for mixer in mixers), default=0) or -1,
            "attention_sink_size": -1,
            "tensor_parallel_shards": 1,
            "pipeline_parallel_stages": 1,
        }
        return facts, sizes


def holds_our_config(source: Source) -> bool:
    """True even after an edit has broken the JSON, so that gen_config may replace it."""
    path = source.file(CONFIG_NAME)
    return path is not None and VERSION_FIELD in path.read_text("utf-8", "replace")


def without_unset(fields: dict[str, Any]) -> dict[str, Any]:
    """MLC-LLM writes -1 for a size that is not set. For a penalty, -1 is a value."""
    return {
        name: value
        for name, value in fields.items()
        if value is not None and (value != -1 or name in SAMPLING_FIELDS)
    }


def _section(fields: dict[str, Any], name: str) -> dict[str, Any]:
    return without_unset(fields[name]) if isinstance(fields.get(name), dict) else {}


def _read_fields(path: Path) -> dict[str, Any]:
    try:
        fields = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise MlcspecError(f"{path} does not exist. `mlcspec gen_config` writes it.") from None
    except (ValueError, RecursionError) as error:
        raise MlcspecError(
            f"{path} is not valid JSON ({error}). Mend it, or run `mlcspec gen_config` again."
        ) from None
    if not isinstance(fields, dict):
        raise MlcspecError(f"{path} is not a JSON object. Run `mlcspec gen_config` again.")
    return fields


def _fault(*, loc: tuple[int | str, ...], msg: str, input: Any, type: str, **_: Any) -> str:
    name = ".".join(map(str, loc))
    if type == "missing":
        return f"{name} is missing"
    if type == "value_error":
        return f"{name} {msg.removeprefix('Value error, ')}"
    if type == "assertion_error":
        return f"{name} contradicts itself"
    return f"{name} is {input!r} ({msg.removeprefix('Input ')})"
