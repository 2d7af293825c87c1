"""A request while the engine works on it."""

import secrets
import time
from array import array
from dataclasses import dataclass, replace
from typing import Literal

from mlcspec.engine.sampling.masks import Masks
from mlcspec.engine.sampling.sampler import Sampler
from mlcspec.engine.types import (
    Deliver,
    DraftSource,
    FinishReason,
    Logits,
    Output,
    Sampling,
    TokenLogprob,
    Usage,
)
from mlcspec.engine.without_images import Drafted, WithoutImages
from mlcspec.log import logger
from mlcspec.runtime.pooling import Floats
from mlcspec.runtime.rows import Namespace
from mlcspec.text.grammars.grammar import Grammar
from mlcspec.text.prompts.chat_tokenizer import ChatTokenizer
from mlcspec.text.replies.base import ReplyParser
from mlcspec.text.replies.form import ReplyForm
from mlcspec.text.replies.output_text import OutputText
from mlcspec.text.replies.parser import parser_type
from mlcspec.text.tokenizer.detokenizer import TextStream
from mlcspec.vision.picture import Picture
from mlcspec.vision.tokens import ImageSpan

Evaluate = Literal["last", "all"]  # the prompt's logits to return


@dataclass(eq=False, repr=False)
class Request:
    """`slots[i]` is the KV slot of `tokens[i]`, and the first `computed` of them are filled."""

    tokens: list[int]  # the prompt, and then the answer too
    sampling: Sampling
    max_tokens: int
    tokenizer: ChatTokenizer
    deliver: Deliver
    is_chat: bool
    index: int = 0
    choice: int = 0
    grammar: Grammar | None = None
    form: ReplyForm | None = None  # tells the answer, which alone has stop strings, from the rest
    evaluate: Evaluate | None = None
    cache_breakpoint: int = 0  # the length of a prefix that a later prompt is likely to go on from
    images: tuple[ImageSpan, ...] = ()

    def __post_init__(self) -> None:
        assert self.tokens and self.max_tokens >= 0
        sampling, tokenizer, grammar = self.sampling, self.tokenizer, self.grammar
        self.tokens, self.slots, self.computed = list(self.tokens), array("i"), 0
        self.namespace = Namespace(sampling.cache_salt)
        self.drafted = 0  # the first slots, which are known to have the draft's KV too
        self.embeddings: dict[Picture, list[Floats]] = {}  # by view, until their rows have run
        self._without_images = WithoutImages(self) if self.images else None
        self.done = self.was_preempted = False
        self.group = object()  # shared by the answers to one call, which take one turn together
        seed = secrets.randbits(31) if sampling.seed is None else int(sampling.seed)
        self.usage = Usage(seed, len(self.tokens))
        self.submitted_at = self._first_token_at = time.perf_counter()

        self._output = Output(self.index)
        self.stop_ids, self._stop_strings = set(sampling.stop_token_ids), list(sampling.stop)
        if not sampling.ignore_eos:
            self.stop_ids.update(tokenizer.stop_token_ids)
            self._stop_strings += tokenizer.stop_strings if self.is_chat and not grammar else ()
        masks = Masks(tokenizer.has_token, grammar, self.stop_ids, sampling.min_tokens)
        self.sampler = Sampler(sampling, seed, self.choice, self.tokens, masks)
        # Harmony's headers would run into the text, once their special tokens are dropped.
        is_parsed = self._stop_strings or (self.form and self.form.is_harmony)
        parser = self.parser() if is_parsed else None
        self._text = OutputText(parser) if parser else self._text_stream()
        # The first position whose logits the caller still waits for.
        every_row = sampling.prompt_logprobs or self.evaluate == "all"
        self._unreported = 0 if every_row else len(self.tokens) - 1

    @property
    def without_images(self) -> Drafted:
        return self._without_images or self

    @property
    def generated(self) -> int:
        return len(self.tokens) - self.usage.prompt_tokens

    @property
    def remaining(self) -> int:
        return self.max_tokens - self.generated

    @property
    def decoding(self) -> bool:
        return self.generated > 0 and self.computed == len(self.tokens) - 1

    @property
    def first_scored(self) -> int:
        """The first position whose logits are needed. The prefix cache may supply those before."""
        return len(self.tokens) - 1 if self.generated else self._unreported

    def parser(self) -> ReplyParser | None:
        """For this reply, from its start."""
        if not self.form:
            return None
        s, stops = self.sampling, self._stop_strings
        kind = parser_type(self.form)
        return kind(self.form, stops, s.skip_special_tokens, s.min_tokens, self.grammar)

    def score_prompt(self, position: int, score: Logits | TokenLogprob | None) -> None:
        assert position == self._unreported
        self._unreported += 1
        if isinstance(score, TokenLogprob):
            self._output.prompt_logprobs.append(score)
        elif score is not None:
            self._output.logits.append(score)

    def commit(
        self,
        token: int,
        guessed_by: DraftSource | None = None,
        logits: Logits | None = None,
        logprob: TokenLogprob | None = None,
    ) -> None:
        """Every output token passes through here, one at a time. It alone ends an answer."""
        assert not self.done
        output, sampling, usage = self._output, self.sampling, self.usage
        self.sampler.accept(token)
        self.tokens.append(token)
        generated = self.generated
        usage.completion_tokens += 1
        usage.accepted_tokens += guessed_by is not None
        if generated == 1:
            self._first_token_at = time.perf_counter()
            usage.ttft_s = self._first_token_at - self.submitted_at
        output.token_ids.append(token)
        output.guessed_by.append(guessed_by)
        if logits is not None and sampling.return_logits:
            output.logits.append(logits)
        if logprob:
            output.logprobs.append(logprob)

        if token in self.stop_ids:
            return self.finish("stop")
        output.text += self._text.push(token)
        if generated == sampling.min_tokens and isinstance(self._text, TextStream):
            self._text = self._text_stream()
        if self._text.stopped or self.sampler.masks.finished:
            self.finish("stop")
        elif generated >= self.max_tokens:
            self.finish("length")

    def resume(self, so_far: Output) -> None:
        """Go on from what another engine wrote of this answer, as if it had been preempted here."""
        assert so_far.usage and not self.generated and len(so_far.token_ids) < self.max_tokens
        for token in so_far.token_ids:
            self.commit(token)
        self.usage, self.was_preempted = replace(so_far.usage), True
        self._output = Output(self.index)

    def finish(self, reason: FinishReason) -> None:
        self.done = True
        self.embeddings.clear()
        if self.generated > 1:
            self.usage.decode_s = time.perf_counter() - self._first_token_at
        self._output.text += self._text.finish()
        self._output.finish_reason = "stop" if self._text.stopped else reason
        self._output.usage = self.usage

    def flush(self) -> None:
        """Hand over what the last round produced. An evaluation reports every chunk."""
        if self._output.token_ids or self._output.finish_reason or self.evaluate:
            output, self._output = self._output, Output(self.index)
            self._send(output)

    def fail(self, error: Exception) -> None:
        self.done, self.evaluate = True, None
        self._output = Output(self.index)
        self._send(error)

    def _text_stream(self) -> TextStream:
        """For the tokens to come. It has the stop strings once `min_tokens` have been written."""
        s = self.sampling
        stops = self._stop_strings if self.generated >= s.min_tokens else ()
        continues = self.generated > 0 or not self.is_chat
        return TextStream(self.tokenizer, self.tokens, stops, continues, s.skip_special_tokens)

    def _send(self, message: Output | Exception) -> None:
        try:
            self.deliver(message)
        except Exception:
            logger.debug("A request's receiver has gone.", exc_info=True)
            self.done = True
