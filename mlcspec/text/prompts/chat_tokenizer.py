"""A tokenizer with its model's prompt formats: conversations, infill and an encoder's inputs."""

import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from mlcspec.artifact.config import ChatConfig, TemplateConfig
from mlcspec.errors import MlcspecError, RequestError
from mlcspec.loaders.files.source import Source
from mlcspec.log import logger
from mlcspec.templates import CHOICES
from mlcspec.templates.pool import RenderBudget
from mlcspec.text import harmony
from mlcspec.text.grammars.schema import Schema
from mlcspec.text.prompts.chat import Chat, ChatOptions, schema_instruction
from mlcspec.text.prompts.framing import ChatFraming, Framing
from mlcspec.text.prompts.infill import Infill
from mlcspec.text.prompts.picture_tags import PictureTags
from mlcspec.text.prompts.template_choice import (
    call_stops,
    find_template,
    opens_with_bos,
    with_stops,
)
from mlcspec.text.tokenizer.files import TokenizerFiles
from mlcspec.text.tokenizer.tokenizer import Encoded, Tokenizer, too_long
from mlcspec.vision.tokens import PictureTokens


class ChatTokenizer(Tokenizer):
    def __init__(
        self, files: TokenizerFiles, config: ChatConfig, conv_template: str | None = None
    ) -> None:
        super().__init__(files, config.spec.vocab_size)
        conversation = TemplateConfig(name=conv_template) if conv_template else config.conv_template
        task = config.spec.task
        template = find_template(conversation, files.chat_template) if task == "generate" else None
        if template:
            conversation = with_stops(conversation, template, files, self._backend)
        elif task == "generate":
            logger.info(f"{config.source_name} has no chat template. To chat, pass {CHOICES}.")
        stops = {
            *config.stop_token_ids,
            *conversation.stop_token_ids,
            *call_stops(files, self.added),
        }
        self.stop_strings = conversation.stop_str

        suppressed = [token for token in config.suppress_tokens if token < self.vocab_size]
        self.has_token[suppressed] = False  # so that no sampler or draft picks them

        if opens_with_bos(files):
            self._text_prefix = self._bos
        wants_bos = template.bos if template else False
        self._chat_prefix = list(conversation.system_prefix_token_ids) or (
            self._text_prefix if wants_bos is None else self._bos * wants_bos
        )
        special = {self._added[i].content for i in {*self._special, *stops} if i in self._added}
        self.picture_tokens = PictureTokens(config.vision, self.added) if config.vision else None
        special |= self.picture_tokens.markers if self.picture_tokens else set()
        self.chat = Chat(template, files, self.added, special) if template else None
        if self.chat and self.chat.is_harmony:  # where it ends a message, though some files list it
            stops.discard(self.added[harmony.END])
        self.stop_token_ids = tuple(sorted(token for token in stops if token < self.vocab_size))
        self.infill = Infill(self.added, special)
        self.framing: Framing | None = None
        if not (encoder := config.spec.encoder):
            self._allow_escaping({*self.infill.markers, *(self.chat.markers if self.chat else ())})
        elif encoder.causal and encoder.reranks:
            self._allow_escaping(self.added)
            self.framing = ChatFraming(self, files, config.do_lower_case)
        else:
            self.framing = Framing(self, files, config.do_lower_case)

    @classmethod
    def open(cls, folder: Path, config: ChatConfig, conv_template: str | None = None) -> Self:
        stage = ["mlcspec", "gen_config", config.source_name, "--quantization", config.quantization]
        remedy = f"Make it again: {shlex.join([*stage, '-o', str(folder)])}"
        if files := TokenizerFiles.read(Source.find(folder), remedy):
            return cls(files, config, conv_template)
        raise MlcspecError(f"{folder} has no tokenizer.json. {remedy}")

    def encode_chat(
        self, messages: Sequence[Mapping[str, Any]], context_size: int | None = None, **options: Any
    ) -> list[int]:
        return self.chat_prompt(messages, context_size, **options).ids

    def chat_prompt(
        self, messages: Sequence[Mapping[str, Any]], context_size: int | None = None, **options: Any
    ) -> Encoded:
        """A conversation, ready for the next answer. `options` are the fields of ChatOptions.

        Its images have been read, so each is a Picture among its message's parts.
        """
        if self.chat is None:
            raise RequestError(
                f"This model has no chat template. Start it again, passing {CHOICES}.", "messages"
            )
        if not messages:
            raise RequestError("A conversation needs at least one message.", "messages")
        if context_size and len(messages) > context_size:
            raise too_long(f"{len(messages)} messages", context_size, "messages")
        tags = PictureTags(self.picture_tokens, context_size)
        with RenderBudget.current().applied():  # one for all its renders
            text, stable = self.chat.prompt(messages, ChatOptions(**options), tags)
        encoded = self._encode(self._chat_prefix, text, "messages", context_size, stable)
        return encoded._replace(pictures=tuple(tags.pictures))

    def schema_to_show(self, schema: Schema | None, context_size: int) -> Schema | None:
        """None if it would take over a third of the context, which the answer needs more."""
        if schema is None:
            return None
        try:
            text = schema_instruction(schema).encode(errors="replace").decode()
        except (RecursionError, TypeError, ValueError):
            return None  # the grammar says what is wrong with it
        room = context_size // 3
        fits = not self._plainly_exceeds(text, room) and len(self._ids(text)) <= room
        return schema if fits else None

    def encode_infill(self, prefix: str, suffix: str, context_size: int | None = None) -> list[int]:
        """Asks for the text between the two. It ends at one of `infill.stop_ids`, or as usual."""
        text = self.infill.prompt(prefix, suffix)
        return self._encode(self._text_prefix, text, "prompt", context_size).ids
