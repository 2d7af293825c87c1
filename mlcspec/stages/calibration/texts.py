"""The text that calibration reads, as tokens."""

import os
import tomllib
from dataclasses import dataclass
from datetime import date
from pathlib import Path

from mlcspec.artifact.layout import Quantization
from mlcspec.errors import MlcspecError, RequestError
from mlcspec.host.files import read_utf8, short_digest
from mlcspec.loaders.files.source import Source
from mlcspec.log import logger
from mlcspec.spec.model import ModelSpec
from mlcspec.stages.gen_config import tokenizer_of
from mlcspec.text.prompts.chat_tokenizer import ChatTokenizer

BUILT_IN = Path(__file__).with_name("text.toml")
LEAST_TOKENS, MOST_TOKENS = 256, 65536
WINDOW = 1024
_CHATS_JOINED = 3  # or a template's standing system message would be much of the text
_SAME_DAY = {"strftime_now": date(2026, 1, 15).strftime}  # for templates that print the date


@dataclass(frozen=True)
class Calibration:
    """What `--calibration` says."""

    wanted: bool = True
    text: str | None = None  # the user's; None: ours, where it is the default

    @staticmethod
    def parse(value: str | os.PathLike[str] | None) -> "Calibration":
        if value in (None, "auto", "none"):
            return Calibration(wanted=value != "none")
        if not (text := read_utf8(Path(value))).strip():
            raise MlcspecError(f"{value} is empty. Give --calibration some pages of text, or none.")
        return Calibration(text=text)

    def suffix(self, kind: Quantization) -> str:
        """Tells its conversions from the default's, in the cache."""
        if self.text:
            return f".{short_digest(self.text)[:8]}"
        return ".plain" if _gains(kind) and not self.wanted else ""

    def check(self, kind: Quantization) -> None:
        if self.text and kind.bits >= 8:
            raise MlcspecError(
                f"{kind.name} has nothing to gain from calibration. Leave --calibration out."
            )

    def applies_to(self, kind: Quantization) -> bool:
        return bool(self.text or (self.wanted and _gains(kind)))

    def texts(self, source: Source, spec: ModelSpec, kind: Quantization) -> list[list[int]]:
        """None at all, if the weights are to be rounded plainly."""
        if not self.applies_to(kind):
            return []
        if spec.encoder:
            logger.warning(
                f"{source.name} is rounded to {kind.name} without calibration, which moves its "
                "results. Leave --quantization out to keep them."
            )
            return []
        if spec.is_head or not (tokenizer := tokenizer_of(source, spec)):
            if self.text or not spec.is_head:
                lack = "is a draft head" if spec.is_head else "has no tokenizer"
                logger.warning(f"{source.name} {lack}, so it is rounded without calibration.")
            return []
        window = min(spec.context_size or WINDOW, WINDOW)
        texts = _windows(self.text, tokenizer, window) if self.text else _ours(tokenizer, window)
        last = tokenizer.vocab_size - 1  # a tokenizer may know more tokens than its model
        return [[min(token, last) for token in text] for text in texts]


AUTO = Calibration()


def _gains(kind: Quantization) -> bool:
    return kind.rotated and kind.bits < 8


def _ours(tokenizer: ChatTokenizer, window: int) -> list[list[int]]:
    pieces = tomllib.loads(BUILT_IN.read_text("utf-8"))["pieces"]
    chats = [piece["turns"] for piece in pieces if "turns" in piece]
    texts = [tokenizer.encode(piece["text"]) for piece in pieces if "text" in piece]
    for first in range(0, len(chats), _CHATS_JOINED):
        turns = [turn for chat in chats[first : first + _CHATS_JOINED] for turn in chat]
        texts.append(_conversation(tokenizer, turns))
    return [text[:window] for text in texts]


def _windows(text: str, tokenizer: ChatTokenizer, window: int) -> list[list[int]]:
    """Each opens with the model's BOS, if it has one."""
    bos, tokens = tokenizer.encode(""), tokenizer.encode(text[: 32 * MOST_TOKENS])
    if len(tokens) < LEAST_TOKENS:
        raise MlcspecError(
            f"The calibration text has only {len(tokens)} tokens. Give it at least "
            f"{LEAST_TOKENS}, and better some thousands, or leave --calibration out."
        )
    if len(tokens) > MOST_TOKENS:
        logger.warning(f"Calibration reads only the first {MOST_TOKENS:,} tokens of the text.")
    tokens, step = tokens[len(bos) : MOST_TOKENS], max(window - len(bos), 1)
    return [bos + tokens[start : start + step] for start in range(0, len(tokens), step)]


def _conversation(tokenizer: ChatTokenizer, turns: list[str]) -> list[int]:
    roles = ("user", "assistant")
    messages = [{"role": roles[i % 2], "content": turn} for i, turn in enumerate(turns)]
    try:
        return tokenizer.encode_chat(messages, variables=_SAME_DAY, add_generation_prompt=False)
    except RequestError:  # a base model has no template
        return tokenizer.encode("\n\n".join(turns))
