"""One answer in OpenAI's words. A writer is given the whole output, or each piece in turn."""

from collections.abc import Sequence

from mlcspec.api.replies import (
    ChatChoice,
    ChatChunkChoice,
    ChatLogprobs,
    ChosenLogprob,
    ReplyMessage,
    TextChoice,
    TextLogprobs,
    TopLogprob,
)
from mlcspec.api.requests import ChatBody, TextBody
from mlcspec.engine.types import Output, TokenLogprob
from mlcspec.text.text_stream import TextStream
from mlcspec.text.tokenizer import Tokenizer


class ChatWriter:
    def __init__(self, tokenizer: Tokenizer, body: ChatBody) -> None:
        self._tokenizer, self._body = tokenizer, body
        self._started = False

    def write(self, piece: Output) -> ChatChoice | ChatChunkChoice:
        # Clients join a stream's fields, so the role is sent once.
        message = ReplyMessage(role=None if self._started else "assistant", content=piece.text)
        self._started = True
        logprobs = None
        if self._body.logprobs:
            logprobs = ChatLogprobs(content=[self._chosen(entry) for entry in piece.logprobs])
        index, reason = piece.index, piece.finish_reason
        if self._body.stream:
            return ChatChunkChoice(
                index=index, finish_reason=reason, delta=message, logprobs=logprobs
            )
        return ChatChoice(index=index, finish_reason=reason, message=message, logprobs=logprobs)

    def _chosen(self, entry: TokenLogprob) -> ChosenLogprob:
        top = [self._scored(token, logprob) for token, logprob in entry.top]
        return ChosenLogprob(**vars(self._scored(entry.token_id, entry.logprob)), top_logprobs=top)

    def _scored(self, token: int, logprob: float) -> TopLogprob:
        data = self._tokenizer.token_bytes(token)
        return TopLogprob(token=_name(data), logprob=logprob, bytes=list(data))


class TextWriter:
    def __init__(
        self,
        tokenizer: Tokenizer,
        body: TextBody,
        prompt: str | list[int],
        prompt_ids: Sequence[int],
    ) -> None:
        self._tokenizer, self._body = tokenizer, body
        self._prompt, self._prompt_ids = prompt, prompt_ids
        self._echo_due = body.echo
        self._characters = TextStream(tokenizer, prompt_ids, (), continues_prompt=True)
        self._offset = 0  # of the next token, in this choice's text

    def write(self, piece: Output) -> TextChoice:
        text, logprobs = piece.text, TextLogprobs()
        if self._echo_due:
            text = self._echo(piece.prompt_logprobs, logprobs) + text
            self._echo_due = False
        for entry in piece.logprobs:
            self._note(logprobs, entry.token_id, entry)
            self._offset += len(self._characters.push(entry.token_id))
        return TextChoice(
            index=piece.index,
            finish_reason=piece.finish_reason,
            text=text,
            logprobs=None if self._body.logprobs is None else logprobs,
        )

    def _echo(self, scores: list[TokenLogprob], logprobs: TextLogprobs) -> str:
        characters = TextStream(self._tokenizer, (), (), continues_prompt=False)
        pieces = [characters.push(token) for token in self._prompt_ids]
        text = self._prompt if isinstance(self._prompt, str) else "".join(pieces)
        if self._body.logprobs is not None:
            for token, piece, entry in zip(self._prompt_ids, pieces, [None, *scores], strict=True):
                self._note(logprobs, token, entry)
                # A special token has no text, unless the prompt spelled it out.
                spelled = piece or logprobs.tokens[-1]
                self._offset += len(spelled if text.startswith(spelled, self._offset) else piece)
        self._offset = len(text)
        return text

    def _note(self, logprobs: TextLogprobs, token: int, entry: TokenLogprob | None) -> None:
        top = None
        if entry:
            ranked = [*entry.top, (token, entry.logprob)]
            top = {_name(self._tokenizer.token_bytes(other)): score for other, score in ranked}
        logprobs.tokens.append(_name(self._tokenizer.token_bytes(token)))
        logprobs.token_logprobs.append(entry.logprob if entry else None)
        logprobs.top_logprobs.append(top)
        logprobs.text_offset.append(self._offset)


def _name(token: bytes) -> str:
    """Part of a character is named as OpenAI names it, so that no two tokens share a name."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
