"""The second stage: write mlc-chat-config.json, the tokenizer and the chat template."""

import logging
import shlex
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mlcspec import loaders, templates
from mlcspec.artifact.base_model import BaseModel, implied_names, size_mismatch
from mlcspec.artifact.config import CONFIG_NAME, SAMPLING_FIELDS, ChatConfig
from mlcspec.artifact.conversation import find_template, with_stops
from mlcspec.artifact.files import replacing
from mlcspec.artifact.output import check_output
from mlcspec.artifact.quantize import find_quantization
from mlcspec.artifact.tokenizer_files import FILE_NAMES, TokenizerFiles
from mlcspec.errors import MlcspecError
from mlcspec.loaders.source import Source
from mlcspec.loaders.spec import ModelSpec

logger = logging.getLogger("mlcspec")


def gen_config(
    source: Source | str | Path,
    quantization: str,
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
    """With `standalone` off, a model may lack a template, and a head gets no tokenizer."""
    if conv_template:
        templates.named(conv_template)
    find_quantization(quantization)
    source, output = Source.find(source), Path(output).expanduser()
    check_output(output, source)
    described = loaders.describe(source, model_type)
    spec = described.spec
    fields = _model_settings(source, spec)
    flags = {
        "conv_template": conv_template,
        "context_window_size": context_window_size,
        "prefill_chunk_size": prefill_chunk_size,
        "max_batch_size": max_batch_size,
    }
    flags = {name: value for name, value in flags.items() if value is not None}
    fields |= flags | {"quantization": quantization, "source_name": source.name, "spec": spec}
    config = ChatConfig.checked(fields, f"the settings for {source.name}")
    if spec.context_size and (context_window_size or 0) > spec.context_size:
        logger.warning(
            f"{source.name} was trained for {spec.context_size} positions, so its answers may "
            f"degrade in a context of {context_window_size}."
        )

    if spec.kind == "llama":
        if base_model:
            logger.info(f"--base-model has no effect here: {source.name} is not a draft head.")
        tokenizer = TokenizerFiles.read(source)
        config = _with_conversation(config, tokenizer, needs_template=standalone)
    else:
        names = [base_model] if base_model else implied_names(source, described.base_model)
        command = ["mlcspec", "gen_config", source.name, "--quantization", quantization]
        for name, value in ({"model_type": model_type} | flags | {"output": output}).items():
            command += [] if value == "auto" else [f"--{name.replace('_', '-')}", str(value)]
        base = _reach_base(source.name, spec, names, command) if standalone else None
        tokenizer = base.tokenizer if base else None
        made_for = base.name if base else next(iter(names), None)
        config = config.model_copy(update={"base_model": made_for})

    contents = tokenizer.contents if tokenizer else {}
    config = config.model_copy(update={"tokenizer_files": tuple(contents)})
    _write(output, contents | {CONFIG_NAME: config.to_json()})
    return config


def _model_settings(source: Source, spec: ModelSpec) -> dict[str, Any]:
    """Sampling defaults, stop ids and MLC-LLM's template. A later file overrides an earlier one."""
    settings: dict[str, Any] = {"context_window_size": spec.context_size}
    eos: list[Any] = []
    for file in ("config.json", "generation_config.json", CONFIG_NAME):
        fields = source.json(file) or {}
        for name in (*SAMPLING_FIELDS, "conv_template"):
            if fields.get(name) is not None:
                settings[name] = fields[name]
        # MLC-LLM writes 2 where it found no EOS, and stops on its template's ids alone.
        if file != CONFIG_NAME and (ids := fields.get("eos_token_id")) is not None:
            eos += [
                token for token in (ids if isinstance(ids, list) else [ids]) if token not in eos
            ]
    return settings | {"eos_token_id": eos}


def _with_conversation(
    config: ChatConfig, files: TokenizerFiles | None, needs_template: bool
) -> ChatConfig:
    if files is None:
        raise MlcspecError(
            f"{config.source_name} has no tokenizer. Put the model's tokenizer.json or "
            "tokenizer.model beside its config."
        )
    tokenizer = files.load()
    conversation = config.conv_template
    if template := find_template(conversation, files.chat_template):
        conversation = with_stops(conversation, template, files, tokenizer)
    elif needs_template:
        raise MlcspecError(
            f"{config.source_name} has no chat template of its own. Pass {templates.CHOICES}."
        )
    named = tokenizer.token_to_id(files.named_tokens.get("eos_token", ""))
    eos = dict.fromkeys([*config.eos_token_id, *([] if named is None else [named])])
    return config.model_copy(update={"conv_template": conversation, "eos_token_id": tuple(eos)})


def _reach_base(
    head: str, spec: ModelSpec, names: list[str], command: list[str]
) -> BaseModel | None:
    """The first of `names` that can be read. `command` reruns this stage."""
    cause = "Its base model is not known."
    for name in names:
        try:
            base = BaseModel.fetch(name)
        except MlcspecError as error:
            cause = f"Its base model is out of reach: {error}"
            continue
        whole = base.spec.kind == "llama"
        if fault := size_mismatch(spec, base.spec) if whole else "that is a draft head too":
            raise MlcspecError(
                f"{head} does not fit {name}: {fault}. "
                "Pass the model that the head was trained for as --base-model."
            )
        logger.info(f"The tokenizer comes from the base model, {name}.")
        return base
    retry = shlex.join([*command, "--base-model", names[-1] if names else "BASE_MODEL"])
    logger.warning(
        f"{head} gets no tokenizer, so serve will use the target's. {cause}\n"
        f"To add the tokenizer: {retry}"
    )
    return None


def _write(output: Path, contents: dict[str, bytes]) -> None:
    """Nothing is replaced until every file is written.

    The config is renamed first: it marks the folder as ours, and lists what has to follow.
    """
    with ExitStack() as renames:
        for name in sorted(contents, key=lambda name: name == CONFIG_NAME):
            renames.enter_context(replacing(output / name)).write_bytes(contents[name])
    for stale in set(FILE_NAMES) - contents.keys():
        (output / stale).unlink(missing_ok=True)
