"""Requests to /tokenize and /detokenize, as vLLM has them."""

from typing import Annotated, Any

from pydantic import Field, InstanceOf, model_validator

from mlcspec.api.completions.body import ChatBody, encode_prompt
from mlcspec.api.conversation import MOST_COUNTED
from mlcspec.api.fields import Listed, ModelRequest
from mlcspec.api.format import Json
from mlcspec.api.job import ServedModel
from mlcspec.errors import RequestError
from mlcspec.text.tokenizer.tokenizer import too_long


class TokenizeBody(ModelRequest):
    """Asks for the very tokens that a completion of `prompt`, or a chat, would read."""

    prompt: str | None = None
    add_special_tokens: bool = True
    chat: InstanceOf[ChatBody] | None = None
    return_token_strs: bool = False

    @model_validator(mode="before")
    @classmethod
    def _with_chat(cls, given: Any) -> Any:
        """A chat's fields stand at the top level."""
        if not isinstance(given, dict) or given.get("messages") is None:
            return given
        own = {name: given.get(name) for name in ("model", "prompt", "return_token_strs")}
        return own | {"chat": ChatBody.parse({k: v for k, v in given.items() if k not in own})}

    def reply(self, model: ServedModel) -> Json:
        most = max(model.context_size, MOST_COUNTED)
        if self.chat and self.prompt is None:
            ids = self.chat.prompt(model, self.chat.conversation(), most).ids
        elif self.prompt is not None and not self.chat:
            ids = self._ids(model, self.prompt, most)
        else:
            raise RequestError("Give either prompt or messages.", "prompt")
        return {
            "count": len(ids),
            "max_model_len": model.context_size,
            "tokens": ids,
            "token_strs": [*map(model.tokenizer.piece, ids)] if self.return_token_strs else None,
        }

    def _ids(self, model: ServedModel, text: str, most: int) -> list[int]:
        if not (framing := model.tokenizer.framing):
            return encode_prompt(model, text, most, self.add_special_tokens)
        (framed,) = framing.texts([text], most)
        if framed.is_cut:
            raise too_long(f"{len(text)} characters", model.context_size, "prompt")
        before, after = model.tokenizer.frame(1).runs
        bare = framed.ids[len(before) : len(framed.ids) - len(after)]
        return framed.ids if self.add_special_tokens else bare


class DetokenizeBody(ModelRequest):
    tokens: Annotated[Listed[int], Field(max_length=MOST_COUNTED)]

    def reply(self, model: ServedModel) -> Json:
        ids = model.tokenizer.check_ids(self.tokens, "tokens")
        return {"prompt": model.tokenizer.decode(ids, skip_special_tokens=False)}
