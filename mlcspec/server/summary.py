"""What clients look up about a model. It can be read from the model's config, without weights."""

from dataclasses import dataclass

from mlcspec import loaders
from mlcspec.api.job import ServedModel
from mlcspec.artifact.config import CONFIG_NAME, ChatConfig, holds_our_config
from mlcspec.engine.setup.options import EngineOptions
from mlcspec.errors import USERS_ERRORS
from mlcspec.loaders.lora.adapted import find_model, parts_of


@dataclass(frozen=True)
class Summary:
    """None: not known yet."""

    task: str | None = None
    context_size: int | None = None

    @staticmethod
    def of(model: ServedModel) -> "Summary":
        return Summary("generate", model.context_size)


def read_summary(options: EngineOptions) -> Summary:
    """The context is the most that it can be: loading may find memory for less."""
    try:
        source = parts_of(find_model(options.model))[0]
        if not all(map(source.at_hand, source.gguf_parts)):  # the config is inside the weights
            return Summary()
        if holds_our_config(source) and (path := source.file(CONFIG_NAME)):
            config = ChatConfig.open(path)
            context: int | None = config.context_window_size
        else:
            context = loaders.describe(source).spec.context_size
    except USERS_ERRORS:  # loading it will say why
        return Summary()
    return Summary("generate", options.overrides.context_window_size or context)
