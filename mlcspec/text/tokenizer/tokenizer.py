"""Text to token ids, and ids back to text."""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from functools import cached_property
from itertools import accumulate
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from tokenizers import AddedToken, decoders, models, normalizers

from mlcspec.errors import ContextLengthError, RequestError
from mlcspec.text.tokenizer.escaping import ESCAPE, unescapers
from mlcspec.text.tokenizer.files import TokenizerFiles, is_byte_level
from mlcspec.vision.picture import Picture

if TYPE_CHECKING:
    from llguidance import LLTokenizer

# Byte-level vocabularies write a visible byte as itself, and the others in order from U+0100.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted({*range(256)} - {*_VISIBLE}))
}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")

_SLICE_CHARACTERS = 2**16
_CHARACTERS_PER_TOKEN = 6  # more than most texts have
# An encoding takes some hundred bytes for each character, while it is made.
_MOST_CHARACTERS, _TEXTS_AT_ONCE = 2**20, 64
_TOKENS_A_CUT_MAY_ADD = 256  # generous: a cut only splits the word that it falls in


class Encoded(NamedTuple):
    ids: list[int]
    cache_breakpoint: int = 0  # how many of them stay as they are when the text goes on
    pictures: tuple[Picture, ...] = ()  # whose tokens are among them, in order


class Frame(NamedTuple):
    """The special tokens that go with one text, or with a pair."""

    runs: list[list[int]]  # before each text, and after the last
    second_segment: int | None  # if a pair has one: where it starts, counted from the second text


class Tokenizer:
    """Safe to share between threads."""

    def __init__(self, files: TokenizerFiles, vocab_size: int | None = None) -> None:
        """`vocab_size` is the model's, which may be more or less than the tokenizer knows."""
        self._backend = backend = files.load()
        self.vocab_size: int = vocab_size or backend.get_vocab_size()
        self._added = backend.get_added_tokens_decoder()
        self.added = {t.content: i for i, t in self._added.items() if i < self.vocab_size}
        self._special = {index for index, token in self._added.items() if token.special}
        self._bytes: dict[int, bytes] = {}
        self.token_ids = np.unique([i for i in backend.get_vocab().values() if i < self.vocab_size])
        self.has_token = np.zeros(self.vocab_size, np.bool_)  # embeddings are often padded
        self.has_token[self.token_ids] = True
        self.stop_token_ids: tuple[int, ...] = ()
        self._bos, self._text_prefix = self._find_bos(files)
        self._byte_level = is_byte_level(backend)
        self._word_pieces = isinstance(backend.model, models.WordPiece)
        strips = (backend.decoder or decoders.Fuse()).decode(["▁a"]) == "a"
        self.strips_first_space: bool = strips or self._word_pieces

    def encode(self, text: str, context_size: int | None = None) -> list[int]:
        """Plain text, in which special tokens count as such. One BOS, if the model uses it.

        A text far beyond `context_size` tokens is refused without being tokenized whole.
        """
        return self._encode(self._text_prefix, text, "prompt", context_size).ids

    def encode_enough(
        self, texts: Sequence[str], count: int, param: str, from_end: bool = False
    ) -> list[list[int]]:
        """With no special tokens. Of a long text, only its first `count` tokens are sure to be
        there and right, or its last: what will be cut off is not worth tokenizing.
        """
        enough, encoded = count + _TOKENS_A_CUT_MAY_ADD, []

        def read(some: Sequence[str], size: int) -> list[list[int]]:
            parts = [text[-size:] if from_end else text[:size] for text in some]
            for part in parts:
                _check_characters(part, param)
            encodings = self._backend.encode_batch_fast(parts, add_special_tokens=False)
            return [self._known(encoding.ids, param) for encoding in encodings]

        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            some = texts[first : first + _TEXTS_AT_ONCE]
            for text, ids in zip(some, read(some, _CHARACTERS_PER_TOKEN * enough), strict=True):
                size = _CHARACTERS_PER_TOKEN * enough
                while len(ids) < enough and size < len(text):
                    if size >= _MOST_CHARACTERS:
                        raise RequestError(
                            f"A text's first {size:,} characters make only {len(ids)} tokens, and "
                            "no more are read. Take out its runs of spaces or of encoded data.",
                            param,
                        )
                    (ids,) = read([text], size := min(4 * size, _MOST_CHARACTERS))
                encoded.append(ids)
        return encoded

    def frame(self, texts: int) -> Frame:
        sample = self._backend.encode("a", "a" if texts == 2 else None)
        runs: list[list[int]] = [[] for _ in range(texts + 1)]
        place, owners = 0, sample.sequence_ids
        for token, owner in zip(sample.ids, owners, strict=True):
            if owner is None:
                runs[place].append(token)
            else:
                place = owner + 1
        has_segments = 1 in sample.type_ids and 1 in owners
        return Frame(runs, sample.type_ids.index(1) - owners.index(1) if has_segments else None)

    def check_ids(self, ids: Iterable[Any], param: str) -> list[int]:
        ids = list(ids)
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) < self.vocab_size:
            return ids  # the usual case, without a loop in Python
        for token in ids:
            whole = isinstance(token, int | np.integer) and not isinstance(token, bool)
            if not (whole and 0 <= token < self.vocab_size):
                limit = f"token ids are integers from 0 to {self.vocab_size - 1}"
                raise RequestError(f"{param} holds {token!r}, but this model's {limit}.", param)
        return [*map(int, ids)]

    def decode(self, ids: Iterable[int], skip_special_tokens: bool = True) -> str:
        spell = self.text_bytes if skip_special_tokens else self.token_bytes
        text = b"".join(map(spell, ids)).decode(errors="replace")
        return text.removeprefix(" ") if self.strips_first_space else text

    def piece(self, token: int) -> str:
        """The vocabulary's own name for a token."""
        piece: str = self._backend.id_to_token(token) or ""
        return piece

    def text_bytes(self, token: int) -> bytes:
        """What a token adds to the text: nothing, if it is special."""
        return b"" if token in self._special else self.token_bytes(token)

    def token_bytes(self, token: int) -> bytes:
        """How a token is spelled; empty for an id that has no token."""
        if not 0 <= token < self.vocab_size:
            return b""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    @cached_property
    def guidance(self) -> "LLTokenizer":
        """llguidance's index of the vocabulary, built for the first request with a schema."""
        from llguidance import LLTokenizer

        size = max(self.vocab_size, max(self._backend.get_vocab().values()) + 1)
        try:
            return LLTokenizer(self._backend.to_str(), size, list(self.stop_token_ids) or None)
        except ValueError as error:
            raise RequestError(
                f"JSON output cannot be enforced with this model's tokenizer ({error}).",
                "response_format",
            ) from None

    def _allow_escaping(self, markers: Collection[str]) -> None:
        """The normalizer removes escapes, so every marker has to be sought before it runs."""
        backend = self._backend
        steps = [*unescapers(markers), backend.normalizer]
        backend.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        backend.add_tokens(
            [
                AddedToken(t.content, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                for t in self._added.values()
                if t.normalized and t.content in markers
            ]
        )

    def _spell(self, token: int) -> bytes:
        piece = self.piece(token)
        if self._word_pieces:
            return (piece[2:] if piece.startswith("##") else f" {piece}").encode()
        if token in self._special or (self._byte_level and token in self._added):
            return piece.encode()
        if self._byte_level:
            return b"".join(bytes([_BYTE_OF[c]]) if c in _BYTE_OF else c.encode() for c in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("▁", " ").encode()

    def _find_bos(self, files: TokenizerFiles) -> tuple[list[int], list[int]]:
        """The BOS, if there is one, and what goes before plain text."""
        framed = self._backend.encode("a")
        automatic = framed.ids[:1] if framed.special_tokens_mask[:1] == [1] else []
        named = self._backend.token_to_id(files.named_tokens.get("bos_token", ""))
        bos = automatic or ([] if named is None else [named])
        stated = files.settings.get("add_bos_token")
        return bos, bos * stated if isinstance(stated, bool) else automatic

    def _encode(
        self, prefix: list[int], text: str, param: str, context_size: int | None, stable: int = 0
    ) -> Encoded:
        """`stable`: how many of the characters will stay as they are."""
        _check_characters(text, param)
        if context_size and self._plainly_exceeds(text, context_size):
            raise too_long(f"{len(text.replace(ESCAPE, ''))} characters", context_size, param)
        ids, cache_breakpoint = (
            self._with_breakpoint(text, stable) if stable else (self._ids(text), 0)
        )
        missing = [] if self._known(ids, param)[: len(prefix)] == prefix else prefix
        return Encoded(missing + ids, cache_breakpoint and cache_breakpoint + len(missing))

    def _known(self, ids: list[int], param: str) -> list[int]:
        if (highest := max(ids, default=0)) >= self.vocab_size:
            spelling = self._backend.id_to_token(highest)
            raise RequestError(
                f"The tokenizer knows {spelling!r}, but the model has no embedding for it. "
                "Leave it out of the prompt.",
                param,
            )
        return ids

    def _with_breakpoint(self, text: str, stable: int) -> tuple[list[int], int]:
        """Leaves out two tokens, which may merge with whatever comes to follow them."""
        encoding = self._backend.encode_batch([text], add_special_tokens=False)[0]
        last = bisect_left(encoding.offsets, stable, key=itemgetter(1))
        return encoding.ids, max(last - 1, 0)

    def _plainly_exceeds(self, text: str, limit: int) -> bool:
        """Counts a slice at a time: megabytes of text at once take seconds and a gigabyte."""
        ends = range(_SLICE_CHARACTERS, len(text), _SLICE_CHARACTERS)
        counts = (len(self._ids(text[end - _SLICE_CHARACTERS : end])) for end in ends)
        return any(total > limit for total in accumulate(n - _TOKENS_A_CUT_MAY_ADD for n in counts))

    def _ids(self, text: str) -> list[int]:
        # Unlike encode, the batch form lets the engine's thread run meanwhile.
        ids: list[int] = self._backend.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids


def _check_characters(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The text holds U+{ord(text[error.start]):04X}, half of a surrogate pair, which "
            "is not a character. Send valid Unicode.",
            param,
        ) from None


def too_long(what: str, context_size: int, param: str) -> ContextLengthError:
    return ContextLengthError(
        f"The prompt's {what} make more tokens than the context of {context_size} holds. "
        "Shorten the prompt.",
        param,
    )
