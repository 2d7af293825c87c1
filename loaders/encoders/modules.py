"""sentence-transformers' files: what follows the model, and how a text is prepared for it."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from mlcspec.errors import MlcspecError
from mlcspec.loaders.encoders.family import HeadLayer
from mlcspec.loaders.fields import ConfigFields
from mlcspec.loaders.files.source import Source
from mlcspec.spec.encoder import Dense, DenseActivation, PoolingMode

MODULES_NAME = "modules.json"
_SETTINGS_NAME = "config_sentence_transformers.json"
_MODES: tuple[PoolingMode, ...] = get_args(PoolingMode)
_OLDER_MODES = {  # after "pooling_mode_"
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "weightedmean": "weightedmean_tokens",
}
_ACTIVATIONS: dict[str, DenseActivation] = {
    "Identity": "identity",
    "Tanh": "tanh",
    "Sigmoid": "sigmoid",
    "SiLU": "silu",
    "GELU": "gelu",
}


@dataclass
class Modules:
    """Those after the model. A checkpoint of transformers alone has none."""

    pooling: tuple[PoolingMode, ...] = ()
    pools_prompt: bool = True
    head: list[HeadLayer] = field(default_factory=list)  # each named for its folder
    normalized: bool = False
    answers: tuple[int, ...] = ()  # a score is the first token's logit, less any second's

    @staticmethod
    def read(source: Source) -> "Modules":
        modules = Modules()
        for kind, folder in _listed(source):
            if kind == "Pooling" and not modules.pooling:
                modules._pool(_config(source, folder))
            elif kind == "Dense" and modules.pooling and not modules.normalized:
                dense = _dense(_config(source, folder))
                modules.head.append(HeadLayer(dense, f"{folder}/linear"))
            elif kind == "Normalize" and modules.pooling:
                modules.normalized = True
            elif kind == "LogitScore":
                modules.answers = _answers(_config(source, folder))
            elif kind != "Dropout" and (kind, folder) != ("Transformer", ""):
                raise MlcspecError(
                    f"{source.name}/{MODULES_NAME} has a {kind} module where none is supported. "
                    "What loads is a Transformer, followed by LogitScore or by Pooling, any Dense "
                    "and Normalize."
                )
        return modules

    def _pool(self, config: ConfigFields) -> None:
        flags = (f"pooling_mode_{_OLDER_MODES.get(mode, mode)}" for mode in _MODES)
        flagged = [mode for mode, flag in zip(_MODES, flags, strict=True) if config.flag(flag)]
        stated: Any = config.values.get("pooling_mode") or flagged or "mean"
        self.pooling = tuple(stated) if isinstance(stated, list) else (stated,)
        for mode in self.pooling:
            replace(config, values={"pooling_mode": mode}).choice("pooling_mode", _MODES, "")
        self.pools_prompt = config.flag("include_prompt", True)
        config.check()


def is_cross_encoder(source: Source) -> bool:
    return _file(source, _SETTINGS_NAME).text("model_type") == "CrossEncoder"


def score_activation(source: Source, model: ConfigFields) -> DenseActivation:
    """Each version has stated it in another place."""
    places = (
        (_file(source, _SETTINGS_NAME), "activation_fn"),
        (model.section("sentence_transformers"), "activation_fn"),
        (model, "sbert_ce_default_activation_function"),
    )
    stated = (_activation(config, key) for config, key in places if config.has(key))
    return next(stated, "sigmoid")


def text_settings(source: Source, longest: int) -> dict[str, Any]:
    """Fields of the converted model's config. `longest` is the most that its positions allow."""
    family = (source.json("config.json") or {}).get("model_type")
    own = _file(source, "sentence_bert_config.json")
    own = own if own.values else _file(source, f"sentence_{family}_config.json")
    tokenizer, settings = _file(source, "tokenizer_config.json"), _file(source, _SETTINGS_NAME)
    config, key = (own, "max_seq_length")
    if not own.has(key):
        config, key = tokenizer, "model_max_length"
    length = min(int(config.number(key, longest)), longest) if _is_finite(config, key) else longest
    config.check()
    prompts = settings.section("prompts").values
    settings.check()
    return {
        "context_window_size": length,
        "do_lower_case": own.values.get("do_lower_case"),
        "prompts": {name: prompt or "" for name, prompt in prompts.items()},
        **{name: settings.values.get(name) for name in ("default_prompt_name", "truncate_dim")},
    }


def _is_finite(config: ConfigFields, key: str) -> bool:
    """transformers writes 1e30 for a tokenizer that has no limit."""
    value = config.values.get(key)
    return not (isinstance(value, int | float) and value > 2**31)


def _listed(source: Source) -> list[tuple[str, str]]:
    """Each module's class and folder."""
    if (path := source.file(MODULES_NAME)) is None:
        return []
    try:
        modules = json.loads(path.read_bytes())
        return [(each["type"].rpartition(".")[2], each["path"].strip("/")) for each in modules]
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise MlcspecError(
            f"{path} is not a list of modules, each with a type and a path ({error!r}). "
            "Correct it, or download it again."
        ) from None


def _file(source: Source, name: str) -> ConfigFields:
    return ConfigFields(source.json(name) or {}, f"{source.name}/{name}")


def _config(source: Source, folder: str) -> ConfigFields:
    if (name := f"{folder}/config.json") not in source.names():
        raise MlcspecError(
            f"{source.name} lacks {name}, which {MODULES_NAME} calls for. "
            f"{source.advice_if_incomplete}"
        )
    return _file(source, name)


def _dense(config: ConfigFields) -> Dense:
    config.refuse_variants({"use_residual": False})
    key = "activation_function"
    return Dense(config.size("out_features"), _activation(config, key, "Tanh"))


def _answers(config: ConfigFields) -> tuple[int, ...]:
    keys = ["true_token_id", *filter(config.has, ["false_token_id"])]
    answers = tuple(config.size(key, least=0) for key in keys)
    config.check()
    return answers


def _activation(config: ConfigFields, key: str, default: str = "") -> DenseActivation:
    """It is stated as the full name of a class of torch."""
    name = str(config.values.get(key) or default).rpartition(".")[2]
    choice = replace(config, values={key: name}).choice(key, _ACTIVATIONS, "Identity")
    config.check()
    return _ACTIVATIONS[choice]
