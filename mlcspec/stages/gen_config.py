"""The second stage: write mlc-chat-config.json, the tokenizer and the chat template."""

import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mlcspec import templates
from mlcspec.artifact.config import CONFIG_NAME, ChatConfig
from mlcspec.artifact.quant_config import DEFAULT_QUANTIZATION, QuantConfig
from mlcspec.errors import MlcspecError
from mlcspec.host.files import replacing
from mlcspec.loaders.files.address import HubError
from mlcspec.loaders.files.source import Source
from mlcspec.loaders.lora.adapted import find_model
from mlcspec.log import logger
from mlcspec.spec.model import ModelSpec
from mlcspec.stages.head_origin import HeadOrigin, implied_names, size_mismatch
from mlcspec.stages.model_settings import model_settings
from mlcspec.stages.output import check_output
from mlcspec.stages.quantization.native import described_for
from mlcspec.stages.tower import vision_of
from mlcspec.text.prompts.chat_tokenizer import ChatTokenizer
from mlcspec.text.prompts.template_choice import find_template, with_stops
from mlcspec.text.tokenizer.files import FILE_NAMES, TokenizerFiles


def gen_config(
    source: Source | str | Path,
    quantization: QuantConfig | str,
    output: Path,
    *,
    model_type: str = "auto",
    conv_template: str | None = None,
    base_model: str | None = None,
    context_window_size: int | None = None,
    prefill_chunk_size: int | None = None,
    max_batch_size: int | None = None,
    standalone: bool = True,
) -> ChatConfig:
    """With `standalone` off, the template is left for serving to choose, and no base is sought."""
    if conv_template:
        templates.named(conv_template)
    QuantConfig.find(quantization)  # a mistake in it should not wait for a download
    source, output = find_model(source), Path(output).expanduser()
    check_output(output, source)
    described, quant_config = described_for(source, quantization, model_type)
    spec = described.spec
    quant_config.check(spec)
    fields = model_settings(source, spec)
    flags: dict[str, Any] = {
        "conv_template": conv_template,
        "context_window_size": context_window_size,
        "prefill_chunk_size": prefill_chunk_size,
        "max_batch_size": max_batch_size,
    }
    flags = {name: value for name, value in flags.items() if value is not None}
    fields |= flags | {"source_name": source.name, "spec": spec, "vision": vision_of(source, spec)}
    fields |= {"quantization": quant_config.default.name, "exceptions": quant_config.override_names}
    config = ChatConfig.checked(fields, f"the settings for {source.name}")
    if spec.context_size and (context_window_size or 0) > spec.context_size:
        logger.warning(
            f"{source.name} was trained for {spec.context_size} positions, so its answers may "
            f"degrade in a context of {context_window_size}."
        )

    tokenizer = TokenizerFiles.read(source)
    if not spec.is_head:
        if base_model:
            logger.info(f"--base-model has no effect here: {source.name} is not a draft head.")
        config = _with_stop_ids(config, tokenizer, standalone and not spec.encoder)
    else:
        names = [base_model] if base_model else implied_names(source, described.base_model)
        made_for = next(iter(names), None)
        if standalone and (names or not tokenizer):
            flags |= {
                "model_type": model_type,
                "quantization": config.quantization,
                "output": output,
            }
            if base := _reach_base(source.name, spec, names, flags):
                tokenizer, made_for = base.tokenizer, base.name
        config = config.model_copy(update={"base_model": made_for})

    contents = tokenizer.contents if tokenizer else {}
    config = config.model_copy(update={"tokenizer_files": tuple(contents)})
    _write(output, contents | {CONFIG_NAME: config.to_json()})
    return config


def tokenizer_of(source: Source, spec: ModelSpec) -> ChatTokenizer | None:
    """The one that a checkpoint will be served with, if it has any."""
    if not (files := TokenizerFiles.read(source)):
        return None
    fields = model_settings(source, spec) | {"source_name": source.name, "spec": spec}
    fields |= {"quantization": DEFAULT_QUANTIZATION}
    return ChatTokenizer(files, ChatConfig.checked(fields, f"the settings for {source.name}"))


def _with_stop_ids(
    config: ChatConfig, files: TokenizerFiles | None, needs_template: bool
) -> ChatConfig:
    if files is None:
        raise MlcspecError(
            f"{config.source_name} has no tokenizer. Put the model's tokenizer.json or "
            "tokenizer.model beside its config."
        )
    tokenizer = files.load()
    conversation = config.conv_template
    if needs_template:
        if (template := find_template(conversation, files.chat_template)) is None:
            raise MlcspecError(
                f"{config.source_name} has no chat template of its own. Pass {templates.CHOICES}."
            )
        conversation = with_stops(conversation, template, files, tokenizer)
    named = tokenizer.token_to_id(files.named_tokens.get("eos_token", ""))
    eos = dict.fromkeys([*config.eos_token_id, *([] if named is None else [named])])
    return config.model_copy(update={"conv_template": conversation, "eos_token_id": tuple(eos)})


def _reach_base(
    head: str, spec: ModelSpec, names: list[str], flags: dict[str, Any]
) -> HeadOrigin | None:
    """The first of `names` that can be read. `flags` are this run's, for advice if none can."""
    cause, advised = "Nothing says which model that is.", "BASE_MODEL"
    for name in names:
        try:
            base = HeadOrigin.fetch(name)
        except MlcspecError as error:
            # The hub may give it once it is reached, but a path has to be replaced.
            cause, advised = str(error), name if isinstance(error, HubError) else "BASE_MODEL"
            continue
        whole = not base.spec.is_head
        if fault := size_mismatch(spec, base.spec) if whole else "that is a draft head too":
            raise MlcspecError(
                f"{head} does not fit {name}: {fault}. "
                "Pass the model that the head was trained for as --base-model."
            )
        logger.info(f"The tokenizer comes from the base model, {name}.")
        return base
    command = ["mlcspec", "gen_config", head]
    for flag, value in (flags | {"base_model": advised}).items():
        command += [] if value == "auto" else [f"--{flag.replace('_', '-')}", str(value)]
    logger.warning(
        f"{head} gets no tokenizer from its base model, so serve will use the target's. {cause}\n"
        "Give --base-model the folder where that model is now, or its hub id. "
        f"To add the tokenizer: {shlex.join(command)}"
    )
    return None


def _write(output: Path, contents: dict[str, bytes]) -> None:
    """Nothing is replaced until every file is written.

    Outdated files go first. Then comes the config, which marks the folder as ours and lists what
    has to follow. So a run that is killed leaves a listed file absent, never a mixture.
    """
    with ExitStack() as renames:
        for name in sorted(contents, key=lambda name: name == CONFIG_NAME):
            renames.enter_context(replacing(output / name)).write_bytes(contents[name])
        for path in (output / name for name in FILE_NAMES):
            if path.is_file() and path.read_bytes() != contents.get(path.name):
                path.unlink()
