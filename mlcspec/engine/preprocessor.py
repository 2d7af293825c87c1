"""Checks prompts and settings, and makes requests of them. It needs no weights."""

import dataclasses
import sys
from collections.abc import Mapping, Sequence
from threading import Event
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlcspec.artifact.config import ChatConfig
from mlcspec.engine.request import Request
from mlcspec.engine.types import Deliver, Sampling
from mlcspec.errors import ContextLengthError, RequestError
from mlcspec.spec.encoder import Task
from mlcspec.spec.vision import SEEING_FAMILIES
from mlcspec.stages.converted import command_line
from mlcspec.text.grammars.grammar import Grammar
from mlcspec.text.grammars.trial import Requester
from mlcspec.text.prompts.chat_tokenizer import ChatTokenizer
from mlcspec.text.prompts.image_parts import with_pictures
from mlcspec.text.replies.form import ReplyForm
from mlcspec.text.tokenizer.tokenizer import Encoded
from mlcspec.vision.access import MediaAccess
from mlcspec.vision.picture import Picture
from mlcspec.vision.tokens import PictureTokens

Prompt = str | Sequence[Mapping[str, Any]] | Sequence[int] | NDArray[np.integer[Any]]
_CHARACTERS_PER_TOKEN = 8  # twice what is usual
_TASKS = {  # what a model does, how it is asked to, and an example
    "generate": ("writes text", "generate or the chat routes", "HuggingFaceTB/SmolLM3-3B"),
    "embed": ("embeds texts", "embed or /v1/embeddings", "sentence-transformers/all-MiniLM-L6-v2"),
    "rerank": ("reranks documents", "rerank or /v1/rerank", "cross-encoder/ms-marco-MiniLM-L6-v2"),
}


@dataclasses.dataclass(eq=False)
class Preprocessor:
    name: str
    config: ChatConfig
    tokenizer: ChatTokenizer
    context_size: int
    media: MediaAccess = dataclasses.field(default_factory=MediaAccess)

    def check_task(self, task: Task) -> None:
        if (own := self.config.spec.task) != task:
            raise RequestError(
                f"{self.name} {_TASKS[own][0]}, through {_TASKS[own][1]}. Use a model that "
                f"{_TASKS[task][0]}, such as {_TASKS[task][2]}.",
                "model",
            )

    @property
    def sees(self) -> bool:
        return self.config.vision is not None

    def picture_tokens(self, param: str = "messages") -> PictureTokens:
        config = self.config
        if tokens := self.tokenizer.picture_tokens:
            return tokens
        advice = "Use a model that sees, such as HuggingFaceTB/SmolVLM-256M-Instruct."
        if config.spec.family in SEEING_FAMILIES:
            original = config.source_name or "ORIGINAL"
            command = command_line("convert_weight", original, "--tower-only", "-o", "FOLDER")
            advice = (
                "If it is a converted folder, and its original has a tower, add that with: "
                f"{command}\nA GGUF model needs its mmproj file beside it."
            )
        raise RequestError(
            f"{self.name} has no vision tower, so it cannot read images. {advice}", param
        )

    def sampling(self, **fields: Any) -> Sampling:
        self.check_task("generate")
        known = [field.name for field in dataclasses.fields(Sampling)]
        if unknown := sorted(set(fields) - set(known)):
            raise RequestError(
                f"{unknown[0]} is not a setting. Use {', '.join(known)}.", unknown[0]
            )
        given = {name: value for name, value in fields.items() if value is not None}
        if isinstance(given.get("stop"), str):
            given["stop"] = [given["stop"]]
        if callable(given.get("logits_processor")):
            given["logits_processor"] = [given["logits_processor"]]
        if "prediction" in given:
            given["prediction"] = self._predicted(given["prediction"])
        sampling = Sampling(**{**self.config.sampling_defaults, **given})
        for name in ("stop_token_ids", "logit_bias"):
            self.tokenizer.check_ids(getattr(sampling, name), name)
        return sampling

    def tokenize(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str) and (framing := self.tokenizer.framing):
            return framing.texts([prompt], sys.maxsize)[0].ids
        if isinstance(prompt, str):
            return self.tokenizer.encode(prompt)
        if not is_list(prompt):
            raise RequestError(
                f"A prompt is text, a list of messages or a list of token ids, not {prompt!r:.60}.",
                "prompt",
            )
        if is_chat(prompt):
            return self.chat_prompt(prompt, None).ids  # type: ignore[arg-type]
        return self.tokenizer.check_ids(prompt, "prompt")

    def chat_prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        most_tokens: int | None,
        *,
        cache_salt: str | None = None,
        **options: Any,
    ) -> Encoded:
        """Reads the images, which may mean fetching them. `options` are those of ChatOptions."""
        continues = options.get("continue_final_message", False)
        self.check_task("generate")
        messages = with_pictures(messages, self.picture_tokens, self.media, continues, cache_salt)
        return self.tokenizer.chat_prompt(messages, most_tokens, **options)

    def grammar(self, sampling: Sampling, cancelled: Event | None = None) -> Grammar | None:
        """Preparing one may be slow, so do it once for all the answers."""
        if not (constraint := sampling.constraint):
            return None
        requester = Requester(sampling.cache_salt, cancelled or Event())
        return Grammar.for_constraint(self.tokenizer, constraint, requester)

    def request(
        self,
        prompt: Prompt,
        sampling: Sampling,
        deliver: Deliver,
        *,
        chat: bool = False,
        grammar: Grammar | None = None,
        form: ReplyForm | None = None,
        cache_breakpoint: int = 0,
        pictures: Sequence[Picture] = (),
        **options: Any,
    ) -> Request:
        """`chat`: the prompt is a conversation, though it may already be token ids.

        A copy of `grammar`, if one is given, holds the answer instead of `sampling.constraint`.
        `form` is a chat's, where the prompt alone does not give it. `options` are Request's.
        The prompt has the tokens of each of `pictures`, in their order.
        """
        self.check_task("generate")
        if is_list(prompt) and is_chat(prompt):
            messages: Any = prompt
            schema = self.tokenizer.schema_to_show(sampling.json_schema, self.context_size)
            # A constraint holds the reply from its first token, so the prompt writes any header.
            is_harmony = self.tokenizer.chat and self.tokenizer.chat.is_harmony
            thinking = False if is_harmony and sampling.constraint else None
            prompt, cache_breakpoint, pictures = self.chat_prompt(
                messages,
                None,
                cache_salt=sampling.cache_salt,
                json_schema=schema,
                thinking=thinking,
            )
            chat = True
        tokens = prompt if is_list(prompt) else self.tokenize(prompt)  # counted before checked
        param = "messages" if chat else "prompt"
        if not len(tokens):
            raise RequestError("The prompt is empty. Give at least one token.", param)
        room = self.context_size - len(tokens)
        wanted = self.context_size if sampling.max_tokens is None else sampling.max_tokens
        if room < min(wanted, 1):
            raise ContextLengthError(
                f"The prompt's {len(tokens)} tokens leave no room for an answer in the context of "
                f"{self.context_size}. Shorten the prompt, or start with a larger "
                "context_window_size and max_total_seq_length.",
                param,
                sizes=(len(tokens), self.context_size - 1),
            )
        ids = self.tokenize(tokens)
        if pictures:
            options["images"] = self.picture_tokens(param).spans(ids, pictures)
        if chat and not (form or sampling.constraint):  # which would hold it from its first token
            form = ReplyForm(self.tokenizer, ids)
        grammar = grammar or self.grammar(sampling)
        options |= {"grammar": grammar, "form": form, "cache_breakpoint": cache_breakpoint}
        return Request(ids, sampling, min(wanted, room), self.tokenizer, deliver, chat, **options)

    def _predicted(self, prediction: Any) -> Any:
        """Its token ids, as far as an answer could reach. Sampling refuses what is neither kind."""
        if isinstance(prediction, str):
            text = prediction[: _CHARACTERS_PER_TOKEN * self.context_size]
            # It cannot change the answer, so half of a surrogate pair is no reason to refuse one.
            text = text.encode(errors="replace").decode()
            prediction = self.tokenizer.encode(text) if text else []
        if is_list(prediction):
            return self.tokenizer.check_ids(prediction[: self.context_size], "prediction")
        return prediction


def is_chat(prompt: Prompt) -> bool:
    return len(prompt) > 0 and isinstance(prompt[0], Mapping)


def is_list(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.ndim > 0
    return isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray)
