"""A GGUF file's vocabulary as a tokenizer. The file only names the way in which text is split."""

import re
from dataclasses import dataclass
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from mlcspec.errors import MlcspecError
from mlcspec.loaders.gguf.presented import Presented
from mlcspec.loaders.gguf.vocabulary import Vocabulary
from mlcspec.log import logger
from mlcspec.templates.ollama import stand_in
from mlcspec.text.tokenizer.classes import (
    QWEN35_WORDS,
    QWEN_WORDS,
    SPACE,
    merges_by_score,
    pieces_decoder,
)


@dataclass(frozen=True)
class _Splitting:
    patterns: tuple[str, ...]  # each cuts the pieces that the one before it left
    ignore_merges: bool = False  # a word that is a token is not merged from its bytes
    adds_bos: bool = False
    composes: bool = False  # to NFC


_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3 = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_CJK = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"


def _by_case(ending: str, number: str) -> str:
    lead, upper, lower = r"[^\r\n\p{L}\p{N}]?", r"\p{Lu}\p{Lt}", r"\p{Ll}"
    upper, lower = (rf"[{case}\p{{Lm}}\p{{Lo}}\p{{M}}]" for case in (upper, lower))
    words = f"{lead}{upper}*{lower}+{ending}|{lead}{upper}+{lower}*{ending}"
    return rf"{words}|{number}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"


# By llama.cpp's names. They are as the models were published; its own patterns only come close.
_NAMED = {
    "llama-bpe llama3 llama-v3 falcon3 midm-2.0": _Splitting((_LLAMA3,), True, True),
    "dbrx smaug-bpe": _Splitting((_LLAMA3,)),
    "qwen2 deepseek-r1-qwen": _Splitting((QWEN_WORDS,), composes=True),
    "megrez stablelm2": _Splitting((QWEN_WORDS,)),
    "qwen35": _Splitting((QWEN35_WORDS,), composes=True),
    "smollm refact starcoder command-r codeshell minerva-7b": _Splitting((r"\p{N}", _GPT2)),
    "gpt-2 phi-2 mellum mpt olmo trillion granite-docling": _Splitting((_GPT2,)),
    "tekken pixtral": _Splitting((_by_case("", r"\p{N}"),), True, True),
    "gpt-4o": _Splitting((_by_case("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"),)),
    "deepseek-coder": _Splitting((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _CJK, r"\p{N}")),
}
SPLITTINGS = {name: splitting for names, splitting in _NAMED.items() for name in names.split()}
_PADDING = re.compile(r"\[PAD\d+\]")  # the converter's name for an id that has no token
_GEMMA4_MARKER = re.compile(r"<\|.*>|<.*\|>")  # special, but the converter lets llama.cpp show it
_ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


def from_gguf(vocabulary: Vocabulary) -> tuple[Tokenizer, dict[str, Any]]:
    """With the fields of its tokenizer_config.json."""
    stated = vocabulary.settings
    kind = stated.choice("model", ("gpt2", "llama", "gemma4"), "llama")
    stated.refuse_variants({"remove_extra_whitespaces": False, "normalizer.lowercase": False})
    stated.check()
    if kind == "gemma4" or stated.text("pre") == "gemma4":  # Ollama calls it llama
        tokenizer, adds_bos = _pieces(vocabulary, is_gemma4=True), True
    elif kind == "llama":
        tokenizer, adds_bos = _pieces(vocabulary), stated.flag("add_bos_token", True)
    else:
        splitting = _find_splitting(vocabulary)
        tokenizer = _byte_level(vocabulary, splitting)
        adds_bos = stated.flag("add_bos_token", splitting.adds_bos)
    stated.check()
    ids = {key: vocabulary.id_of(role) for role, key in _ROLES.items()}
    named = {
        key: tokenizer.id_to_token(index)
        for key, index in ids.items()
        # A token that is named becomes special, and some files name an ordinary one.
        if index is not None and vocabulary.types[index] not in (TokenType.NORMAL, TokenType.BYTE)
    }
    return tokenizer, named | {"add_bos_token": adds_bos}


def chat_templates(gguf: Presented) -> dict[str, str]:
    """By their names in tokenizer_config.json."""
    stated, ollama = gguf.model.fields("tokenizer"), gguf.ollama
    default = stated.text("chat_template")
    if not default and ollama and (default := stand_in(gguf.ollama_template)):
        logger.warning(
            f"{ollama.name} has no Jinja chat template, so a built-in one stands in for Ollama's. "
            "It cannot call tools. For those, use a GGUF file of the model from the hub."
        )
    found = {"default": default, "tool_use": stated.text("chat_template.tool_use")}
    return {name: source for name, source in found.items() if source}


def _find_splitting(vocabulary: Vocabulary) -> _Splitting:
    name, architecture = vocabulary.settings.text("pre"), vocabulary.model.architecture
    if name in (None, "default"):  # early files, and Ollama's
        if architecture == "mistral3":
            name = "tekken"
        elif vocabulary.model.is_gpt_oss:
            name = "gpt-4o"
        elif architecture.startswith("qwen"):
            name = "qwen35" if architecture.startswith("qwen35") else "qwen2"
        elif vocabulary.tokens[128009:128010] == ["<|eot_id|>"]:
            name = "llama-bpe"
    if name not in SPLITTINGS:
        raise MlcspecError(
            f"{vocabulary.model.origin} splits text with the pre-tokenizer {name or 'default'}, "
            f"which is not supported (only {', '.join(sorted(SPLITTINGS))}). Use a newer file of "
            "the model, or its original weights."
        )
    if architecture == "smollm3":  # Llama 3's tokenizer without its BOS, which gets another name
        return _Splitting(SPLITTINGS[name].patterns, ignore_merges=True)
    return SPLITTINGS[name]


def _byte_level(vocabulary: Vocabulary, splitting: _Splitting) -> Tokenizer:
    ids = _ids(vocabulary, vocabulary.tokens)
    merges = _merges(vocabulary, ids)
    tokenizer = Tokenizer(models.BPE(ids, merges, ignore_merges=splitting.ignore_merges))
    if vocabulary.settings.flag("normalizer.nfc", splitting.composes):
        tokenizer.normalizer = normalizers.NFC()
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in splitting.patterns]
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(_added(vocabulary, ids))
    return tokenizer


def _pieces(vocabulary: Vocabulary, is_gemma4: bool = False) -> Tokenizer:
    """SentencePiece's kind."""
    stated, types = vocabulary.settings, vocabulary.types
    is_gemma = vocabulary.model.architecture.startswith("gemma")
    spaced = not is_gemma4 and stated.flag("add_space_prefix", not is_gemma)
    where = stated.choice("metaspace.prepend_scheme", ("always", "first", "never"), "always")
    spaced &= where != "never"
    # The converter writes an added token's marks for a space as spaces.
    tokens = [text if spaced else text.replace(" ", SPACE) for text in vocabulary.tokens]
    ids = _ids(vocabulary, tokens)
    if is_gemma4:
        merges = _merges(vocabulary, ids)
    else:
        scores = vocabulary.numbers("scores", 0)
        merges = merges_by_score(
            {text: scores[index] for text, index in ids.items() if types[index] == TokenType.NORMAL}
        )
    unknown = next((text for text, i in ids.items() if types[i] == TokenType.UNKNOWN), None)
    tokenizer = Tokenizer(
        models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    )
    steps = [normalizers.Prepend(SPACE)] * (spaced and where == "always")
    tokenizer.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", SPACE)])
    if spaced and where == "first":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, where, split=False)
    tokenizer.decoder = pieces_decoder(spaced)
    added = []
    for token in _added(vocabulary, ids):
        text, special = token.content, token.special
        special |= is_gemma4 and bool(_GEMMA4_MARKER.fullmatch(text))
        # Phi-3's markers swallow the space after them, which the file does not record.
        swallows = vocabulary.model.architecture == "phi3"
        swallows &= text not in ("<unk>", "<s>", "<|endoftext|>")
        is_spaces = SPACE in text and not (spaced or special or is_gemma4)
        added.append(AddedToken(text, special=special, rstrip=swallows, normalized=is_spaces))
    tokenizer.add_tokens(added)
    return tokenizer


def _ids(vocabulary: Vocabulary, tokens: list[str]) -> dict[str, int]:
    ids: dict[str, int] = {}
    for index, (text, kind) in enumerate(zip(tokens, vocabulary.types, strict=True)):
        if text and (kind == TokenType.NORMAL or not _PADDING.fullmatch(text)):
            ids.setdefault(text, index)
    if not ids:
        raise vocabulary.damaged("tokens is empty")
    return ids


def _merges(vocabulary: Vocabulary, ids: dict[str, int]) -> list[tuple[str, str]]:
    pairs = []
    for merge in vocabulary.texts("merges"):
        left, _, right = merge.partition(" ")
        if not (left in ids and right in ids and left + right in ids):  # tokenizers may panic
            raise vocabulary.damaged(f"merges has {merge[:40]!r}, which does not join two tokens")
        pairs.append((left, right))
    return pairs


def _added(vocabulary: Vocabulary, ids: dict[str, int]) -> list[AddedToken]:
    special = {TokenType.UNKNOWN: True, TokenType.CONTROL: True, TokenType.USER_DEFINED: False}
    kinds: dict[str, Any] = {text: vocabulary.types[index] for text, index in ids.items()}
    return [
        AddedToken(text, special=special[kind], normalized=False)
        for text, kind in kinds.items()
        if kind in special
    ]
