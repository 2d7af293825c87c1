"""A model's tokenizer and chat template, wherever transformers has stored them over the years."""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from tokenizers import AddedToken, Tokenizer

from mlcspec.errors import MlcspecError
from mlcspec.loaders.source import Source

TOKENIZER_NAME = "tokenizer.json"
FILE_NAMES = (
    TOKENIZER_NAME,
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass
class TokenizerFiles:
    origin: str  # for messages
    contents: dict[str, bytes]  # by file name; tokenizer.json is always there

    @classmethod
    def read(cls, source: Source) -> "TokenizerFiles | None":
        """None if the source has no tokenizer."""
        files = cls(source.name, {})
        for name in FILE_NAMES:
            superseded = name == "tokenizer.model" and TOKENIZER_NAME in files.contents
            if not superseded and (path := source.file(name)):
                files.contents[name] = path.read_bytes()
        if (model := files.contents.get("tokenizer.model")) is not None:
            from mlcspec.text.sentencepiece_model import to_tokenizer_json

            files.contents[TOKENIZER_NAME] = to_tokenizer_json(model, files.settings, source.name)
        return files if TOKENIZER_NAME in files.contents else None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """Once tokenizer_config.json lists the added tokens, special_tokens_map.json is moot."""
        settings, older = self._json("tokenizer_config.json"), self._json("special_tokens_map.json")
        return older | settings if "added_tokens_decoder" in settings else settings | older

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and their like, as templates refer to them."""
        texts = {key: _text(value) for key, value in self.settings.items()}
        if "tokenizer.model" in self.contents:
            texts = {"bos_token": "<s>", "eos_token": "</s>"} | texts
        return {key: text for key, text in texts.items() if key.endswith("_token") and text}

    @property
    def chat_template(self) -> str | None:
        if "chat_template.jinja" in self.contents:
            try:
                return self.contents["chat_template.jinja"].decode("utf-8-sig") or None
            except UnicodeDecodeError:
                raise self._damaged("chat_template.jinja", "it is not UTF-8 text") from None
        stored = (self.settings | self._json("chat_template.json")).get("chat_template")
        if isinstance(stored, list):
            entries = (entry for entry in stored if isinstance(entry, dict))
            stored = {str(entry.get("name")): entry.get("template") for entry in entries}
        if isinstance(stored, dict):
            stored = stored.get("default")
        return stored if isinstance(stored, str) and stored else None

    def load(self) -> Tokenizer:
        try:
            tokenizer = Tokenizer.from_str(self.contents[TOKENIZER_NAME].decode("utf-8-sig"))
        except Exception as error:  # tokenizers raises nothing narrower
            raise self._damaged(TOKENIZER_NAME, error) from None
        tokenizer.no_padding()
        tokenizer.no_truncation()
        try:
            tokenizer.add_tokens(self._added_tokens(tokenizer))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise self._damaged("The list of added tokens", repr(error)) from None
        return tokenizer

    def _added_tokens(self, tokenizer: Tokenizer) -> list[AddedToken]:
        """Those of tokenizer.json and those that only the other files list, in order of id."""
        added = {
            index: {"content": text} for text, index in self._json("added_tokens.json").items()
        }
        for index, token in tokenizer.get_added_tokens_decoder().items():
            added[index] = {key: getattr(token, key) for key in ("content", *_FLAGS)}
        for index, entry in self.settings.get("added_tokens_decoder", {}).items():
            added[int(index)] = entry
        extra = self.settings.get("additional_special_tokens", [])
        named = {*self.named_tokens.values(), *map(_text, extra)}
        for text in filter(None, named):
            if (known := tokenizer.token_to_id(text)) is not None:
                added.setdefault(known, {"content": text})

        tokens = []
        for _, entry in sorted(added.items()):
            text, flags = entry["content"], {flag: bool(entry.get(flag)) for flag in _FLAGS}
            # Fine-tunes often add <|im_start|> and its like without marking them special.
            if flags["special"] or text in named or (text[:2], text[-2:]) == ("<|", "|>"):
                # A normalized one would be recognised only after a space.
                flags |= {"special": True, "normalized": False}
            tokens.append(AddedToken(text, **flags))
        return tokens

    def _json(self, name: str) -> dict[str, Any]:
        try:
            fields = json.loads(self.contents.get(name, b"{}"))
        except ValueError as error:
            raise self._damaged(name, error) from None
        if not isinstance(fields, dict):
            raise self._damaged(name, "it is not a JSON object")
        return {key: value for key, value in fields.items() if value is not None}

    def _damaged(self, name: str, cause: object) -> MlcspecError:
        return MlcspecError(
            f"{name} in {self.origin} cannot be read ({cause}). Mend it or download it again."
        )


def _text(token: Any) -> str | None:
    """Older files store a token as an object."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
