"""What clients look up about a model. It can be read from the model's config, without weights."""

from dataclasses import dataclass

from mlcspec import loaders
from mlcspec.artifact.config import CONFIG_NAME, ChatConfig, holds_our_config
from mlcspec.engine.preprocessor import Preprocessor
from mlcspec.engine.setup.options import EngineOptions
from mlcspec.errors import USERS_ERRORS
from mlcspec.loaders.lora.adapted import find_model, parts_of
from mlcspec.spec.encoder import Task
from mlcspec.stages.model_settings import model_settings


@dataclass(frozen=True)
class Summary:
    """None: not known yet."""

    task: Task | None = None
    context_size: int | None = None

    @staticmethod
    def of(model: Preprocessor) -> "Summary":
        return Summary(model.config.spec.task, model.context_size)


def read_summary(options: EngineOptions) -> Summary:
    """The context is the most that it can be: loading may find memory for less."""
    try:
        source = parts_of(find_model(options.model))[0]
        if not all(map(source.at_hand, source.gguf_parts)):  # the config is inside the weights
            return Summary()
        if holds_our_config(source) and (path := source.file(CONFIG_NAME)):
            config = ChatConfig.open(path)
            spec, own = config.spec, config.context_window_size
        else:
            spec = loaders.describe(source).spec
            own = model_settings(source, spec)["context_window_size"]
    except USERS_ERRORS:  # loading it will say why
        return Summary()
    asked = options.overrides.context_window_size or own
    return Summary(spec.task, own if spec.encoder and asked > (spec.context_size or 0) else asked)
