"""A model's tokenizer and chat template, wherever transformers has stored them over the years."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer, decoders, models, processors

from mlcspec.errors import MlcspecError
from mlcspec.loaders.files.source import Source
from mlcspec.loaders.lora.adapted import parts_of
from mlcspec.text.tokenizer.classes import CLASSES, SENTENCEPIECE_TOKENS, find_class, stated_class

TOKENIZER_NAME = "tokenizer.json"
_SETTINGS_NAME = "tokenizer_config.json"
_TOOL_TEMPLATE_NAME = "chat_template_tool_use.jinja"
FILE_NAMES = (
    TOKENIZER_NAME,
    "tokenizer.model",
    _SETTINGS_NAME,
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    _TOOL_TEMPLATE_NAME,
)
_REMEDY = "Mend it or download it again."
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_STANDARD_TOKENS = [f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]


@dataclass
class TokenizerFiles:
    origin: str  # for messages
    contents: dict[str, bytes]  # by file name; tokenizer.json is always there
    remedy: str = _REMEDY  # for a damaged file

    @classmethod
    def read(cls, source: Source, remedy: str = _REMEDY) -> "TokenizerFiles | None":
        """None if the source has no tokenizer.

        What a checkpoint leaves to its tokenizer class is written into `contents`. So a converted
        folder, which has no config.json, is read as it stands.
        """
        files = cls(source.name, {}, remedy)
        if source.gguf:
            from mlcspec.text.tokenizer.gguf_tokenizer import chat_templates, from_gguf

            tokenizer, settings = from_gguf(source.gguf.vocabulary)
            files.contents[TOKENIZER_NAME] = tokenizer.to_str().encode()
            files._update_settings(settings | {"chat_template": chat_templates(source.gguf)})
            # An adapter on it may have a template of its own.
            if own := (source.json(_SETTINGS_NAME) or {}).get("chat_template"):
                files._update_settings({"chat_template": own})
            if path := source.file("chat_template.jinja"):
                files.contents[path.name] = path.read_bytes()
            return files
        for name in FILE_NAMES:
            superseded = name == "tokenizer.model" and TOKENIZER_NAME in files.contents
            if not superseded and (path := source.file(name)):
                files.contents[name] = path.read_bytes()
        if path := source.file("additional_chat_templates/tool_use.jinja"):
            files.contents[_TOOL_TEMPLATE_NAME] = path.read_bytes()
        config = source.json("config.json")
        if TOKENIZER_NAME not in files.contents:
            files._convert(source, config or {})
        elif config:
            files._apply_class(config)
        if (gguf := parts_of(source)[0].gguf) and not files.chat_template:
            from mlcspec.text.tokenizer.gguf_tokenizer import chat_templates

            # An adapter has brought a tokenizer, but no template.
            files._update_settings({"chat_template": chat_templates(gguf)})
        return files if TOKENIZER_NAME in files.contents else None

    @property
    def settings(self) -> dict[str, Any]:
        return {key: value for key, value in self._stated().items() if value is not None}

    @cached_property
    def named_tokens(self) -> dict[str, str]:
        """`bos_token`, `eos_token` and their like, as templates refer to them."""
        settings = self.settings
        named = dict.fromkeys(_STANDARD_TOKENS) | {
            key: value for key, value in settings.items() if key.endswith("_token")
        }
        if isinstance(extra := settings.get("extra_special_tokens"), dict):
            named |= extra
        return {key: text for key, value in named.items() if (text := _text(value))}

    @property
    def chat_template(self) -> str | None:
        return self._template("default", "chat_template.jinja")

    @property
    def tool_template(self) -> str | None:
        """Some models have a second template, for conversations with tools."""
        return self._template("tool_use", _TOOL_TEMPLATE_NAME)

    def load(self) -> Tokenizer:
        tokenizer = self.parsed()
        tokenizer.no_padding()
        tokenizer.no_truncation()
        try:
            tokenizer.add_tokens(self._added_tokens(tokenizer))
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise self._damaged("The list of added tokens", repr(error)) from None
        return tokenizer

    def parsed(self) -> Tokenizer:
        """tokenizer.json alone."""
        try:
            return Tokenizer.from_str(self.contents[TOKENIZER_NAME].decode("utf-8-sig"))
        except Exception as error:  # tokenizers raises nothing narrower
            raise self._damaged(TOKENIZER_NAME, error) from None

    def _convert(self, source: Source, config: dict[str, Any]) -> None:
        """Makes tokenizer.json from the older files, if there are any."""
        stated = stated_class(self.settings, config)
        kind = find_class(self.settings, config)
        if (model := self.contents.get("tokenizer.model")) is not None:
            from mlcspec.text.tokenizer.sentencepiece_model import from_sentencepiece

            tokenizer = from_sentencepiece(model, self.settings, self.origin)
            adds_bos = kind.adds_bos if kind else not stated
            if not adds_bos:  # then only add_bos_token adds one
                tokenizer.post_processor = None
            if kind and not kind.byte_level:
                kind.set_splitting(tokenizer, self.settings)
        elif (vocab := source.file("vocab.json")) and (merges := source.file("merges.txt")):
            kind = kind or CLASSES.get(stated)
            if not (kind and kind.byte_level):
                raise MlcspecError(
                    f"vocab.json in {self.origin} needs the tokenizer_class GPT2Tokenizer or "
                    f"Qwen2Tokenizer, but {_SETTINGS_NAME} names {stated or 'none'}. "
                    "Put the model's tokenizer.json beside it."
                )
            try:
                tokenizer = _from_byte_pairs(vocab, merges)
            except Exception as error:  # tokenizers raises nothing narrower
                raise self._damaged("vocab.json or merges.txt", error) from None
            kind.set_splitting(tokenizer, self.settings)
        elif kind is CLASSES["BertTokenizer"] and (vocab := source.file("vocab.txt")):
            try:
                tokenizer = _from_word_pieces(vocab, kind.default_tokens)
            except (KeyError, ValueError) as error:
                raise self._damaged("vocab.txt", repr(error)) from None
            kind.set_splitting(tokenizer, self.settings)
        else:
            return
        self.contents[TOKENIZER_NAME] = tokenizer.to_str().encode()
        self._name_tokens(tokenizer, kind.default_tokens if kind else SENTENCEPIECE_TOKENS)
        if not kind:
            self._seek_added_tokens_first()

    def _seek_added_tokens_first(self) -> None:
        """After SentencePiece's normalizer, one would be found only where a space precedes it."""
        added = self.load().get_added_tokens_decoder()
        listed = {index: _entry(token) | {"normalized": False} for index, token in added.items()}
        self._update_settings(self._stated() | {"added_tokens_decoder": listed})

    def _apply_class(self, config: dict[str, Any]) -> None:
        """A tokenizer.json keeps its rule for BOS and, if it is byte-level, all else."""
        settings = self.settings
        kind = find_class(settings, config)
        if "add_bos_token" in settings and (kind or stated_class(settings, config)):
            self._update_settings({"add_bos_token": None})
        if not kind or kind.byte_level != is_byte_level(tokenizer := self.parsed()):
            return  # no class, or one that is a mistake
        if not kind.byte_level:
            kind.set_splitting(tokenizer, settings)
            self.contents[TOKENIZER_NAME] = tokenizer.to_str().encode()
        self._name_tokens(tokenizer, kind.default_tokens)

    def _name_tokens(self, tokenizer: Tokenizer, default_tokens: Mapping[str, str]) -> None:
        stated = self._stated()  # in which null means that there is no such token
        self._update_settings(
            {
                key: text
                for key, text in default_tokens.items()
                if key not in stated and tokenizer.token_to_id(text) is not None
            }
        )

    def _update_settings(self, changes: Mapping[str, Any]) -> None:
        if changes:
            settings = {**self._json(_SETTINGS_NAME), **changes}
            self.contents[_SETTINGS_NAME] = json.dumps(settings, indent=2).encode()

    def _stated(self) -> dict[str, Any]:
        """Once tokenizer_config.json lists the added tokens, special_tokens_map.json is moot."""
        settings = self._json(_SETTINGS_NAME)
        older = self._json("special_tokens_map.json")
        return older | settings if "added_tokens_decoder" in settings else settings | older

    def _template(self, name: str, file: str) -> str | None:
        if file in self.contents:
            with suppress(UnicodeDecodeError):
                if b"\0" not in self.contents[file]:  # as a crash leaves; Jinja would print them
                    return self.contents[file].decode("utf-8-sig") or None
            raise self._damaged(file, "it is not UTF-8 text")
        stored = (self._json("chat_template.json") | self.settings).get("chat_template")
        if isinstance(stored, list):
            entries = (entry for entry in stored if isinstance(entry, dict))
            stored = {str(entry.get("name")): entry.get("template") for entry in entries}
        source = (stored if isinstance(stored, dict) else {"default": stored}).get(name)
        return source if isinstance(source, str) and source else None

    def _added_tokens(self, tokenizer: Tokenizer) -> list[AddedToken]:
        """Those of tokenizer.json and those that only the other files list, in order of id."""
        settings = self.settings
        added: dict[int, Any] = {
            index: {"content": text} for text, index in self._json("added_tokens.json").items()
        }
        for index, token in tokenizer.get_added_tokens_decoder().items():
            added[index] = _entry(token)
        for index, entry in settings.get("added_tokens_decoder", {}).items():
            added[int(index)] = entry
        entries = {entry["content"]: entry for _, entry in sorted(added.items())}

        lists = (settings.get(f"{kind}_special_tokens") for kind in ("additional", "extra"))
        listed = [token for tokens in lists if isinstance(tokens, list) for token in tokens]
        forms = {_text(token): token for token in [*settings.values(), *listed]}
        for text in filter(None, [*self.named_tokens.values(), *map(_text, listed)]):
            flags = forms[text] if isinstance(forms.get(text), dict) else {}
            entries[text] = entries.get(text, flags) | {"special": True}

        tokens = []
        for text, entry in entries.items():
            flags = {flag: bool(entry.get(flag, flag == "normalized")) for flag in _FLAGS}
            flags["normalized"] &= not flags["special"]  # or it would be found only after a space
            tokens.append(AddedToken(text, **flags))
        return tokens

    def _json(self, name: str) -> dict[str, Any]:
        try:
            fields = json.loads(self.contents.get(name, b"{}"))
        except (ValueError, RecursionError) as error:
            raise self._damaged(name, error) from None
        if not isinstance(fields, dict):
            raise self._damaged(name, "it is not a JSON object")
        return fields

    def _damaged(self, name: str, cause: object) -> MlcspecError:
        return MlcspecError(f"{name} in {self.origin} cannot be read ({cause}). {self.remedy}")


def _from_byte_pairs(vocab: Path, merges: Path) -> Tokenizer:
    ids = json.loads(vocab.read_bytes())
    lines = merges.read_text(encoding="utf-8-sig").splitlines()
    pairs: list[Any] = [
        tuple(line.split()) for line in lines if line.strip() and line[:8] != "#version"
    ]
    if not lines or {*map(len, pairs)} - {2} or {*map(type, ids.values())} != {int}:
        raise ValueError("one must hold whole numbers as ids, and the other two tokens on a line")
    if unknown := next((pair for pair in pairs if "".join(pair) not in ids), None):
        raise ValueError(f"{' '.join(unknown):.40} merges into no token")  # tokenizers may panic
    return Tokenizer(models.BPE(ids, pairs))


def _from_word_pieces(vocab: Path, named: Mapping[str, str]) -> Tokenizer:
    lines = vocab.read_text(encoding="utf-8-sig").rstrip("\n").split("\n")
    ids = {piece: index for index, piece in enumerate(lines)}
    unknown, *ends = (
        (named[key], ids[named[key]]) for key in ("unk_token", "sep_token", "cls_token")
    )
    tokenizer = Tokenizer(models.WordPiece(ids, unk_token=unknown[0]))
    tokenizer.post_processor = processors.BertProcessing(*ends)
    return tokenizer


def is_byte_level(tokenizer: Tokenizer) -> bool:
    return bool((tokenizer.decoder or decoders.Fuse()).decode(["a", "Ġ"]) == "a ")


def _entry(token: AddedToken) -> dict[str, Any]:
    return {key: getattr(token, key) for key in ("content", *_FLAGS)}


def _text(token: Any) -> str | None:
    """Older files store a token as an object."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None
