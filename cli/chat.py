"""`mlcspec chat`: a conversation in the terminal, or from a pipe."""

import io
import logging
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mlcspec.cli.model_flags import ModelFlags
from mlcspec.errors import MlcspecError, RequestError

if TYPE_CHECKING:
    from mlcspec.engine.engine import Engine
    from mlcspec.engine.types import Output, Usage

_log = logging.getLogger("mlcspec")

_SETTINGS: dict[str, Callable[[str], Any]] = {
    "temperature": float,
    "top_p": float,
    "top_k": int,
    "min_p": float,
    "seed": int,
    "max_tokens": int,
    "presence_penalty": float,
    "frequency_penalty": float,
    "repetition_penalty": float,
    "stop": lambda text: text.split(","),
    "speculative": lambda text: {"true": True, "false": False}[text.lower()],
}
_HELP = f"""\
/set KEY=VALUE;...  change {", ".join(_SETTINGS)}
/stats              speed and drafting of the last answer
/reset              start a new conversation
/help               show this
/exit               leave, as Ctrl-D does. Ctrl-C stops an answer"""


def chat(
    flags: ModelFlags,
    prompt: Annotated[str | None, typer.Option(help="Answer this, then exit.")] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    settings: Annotated[
        str, typer.Option("--set", metavar="KEY=VALUE;...", help="As /set: temperature=0;seed=1.")
    ] = "",
    show_drafts: Annotated[
        bool, typer.Option("--show-drafts", help="Colour the tokens that a draft supplied.")
    ] = False,
) -> None:
    """Chat with a model. From a pipe, each line is a turn."""
    sampling = _parse_settings(settings)
    opening = [{"role": "system", "content": system}] if system else []
    if isinstance(sys.stdout, io.TextIOWrapper):  # the locale may lack what the model writes
        sys.stdout.reconfigure(errors="replace")
    with flags.open() as engine:
        engine.core.sampling(**sampling)  # a wrong value is refused now, not at every question
        conversation = _Conversation(engine, opening, sampling, show_drafts)
        if prompt is not None:
            conversation.answer(prompt)
            return
        for line in _lines():
            try:
                conversation.obey(line) if line.startswith("/") else conversation.answer(line)
            except RequestError as error:
                if not sys.stdin.isatty():  # later lines count on this one
                    raise
                _log.error(error)


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        _log.info("/help lists the commands.")
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig")
    while True:
        try:
            line = input(">>> " if interactive else "").strip()
        except KeyboardInterrupt:
            _log.info("\nTo leave, type /exit or press Ctrl-D.")
            continue
        except UnicodeDecodeError:
            raise MlcspecError("The input is not UTF-8 text. Save it as UTF-8.") from None
        except EOFError:
            return
        if line == "/exit":
            return
        if line:
            yield line


def _parse_settings(text: str) -> dict[str, Any]:
    settings = {}
    for item in filter(str.strip, text.split(";")):
        key, equals, value = (part.strip() for part in item.partition("="))
        if key not in _SETTINGS:
            raise RequestError(f"There is no setting {key!r}. There are {', '.join(_SETTINGS)}.")
        if not equals:
            raise RequestError(f"Write {key}=VALUE, or {key}= to restore its default.")
        try:
            settings[key] = _SETTINGS[key](value) if value else None
        except (KeyError, ValueError):
            raise RequestError(
                f"{key} cannot be {value!r}. Write, say, temperature=0.7;seed=1;speculative=false."
            ) from None
    return settings


@dataclass
class _Conversation:
    engine: "Engine"
    opening: list[dict[str, str]]
    sampling: dict[str, Any]
    show_drafts: bool
    turns: list[dict[str, str]] = field(default_factory=list)
    usage: "Usage | None" = None

    def obey(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        match command:
            case "/help":
                print(_HELP)
            case "/reset":
                self.turns.clear()
            case "/set":
                changed = self.sampling | _parse_settings(argument)
                checked = self.engine.core.sampling(**changed)
                self.sampling = changed
                _log.info("; ".join(f"{key}={getattr(checked, key)}" for key in _SETTINGS))
            case "/stats" | "/metrics":
                print(_describe(self.usage) if self.usage else "No answer has finished yet.")
            case _:
                raise RequestError(f"There is no command {command}. /help lists them.")

    def answer(self, question: str) -> None:
        """An answer that Ctrl-C cuts short stays in the conversation, as far as it got."""
        asked = {"role": "user", "content": question}
        reply = {"role": "assistant", "content": ""}
        show = _DraftPainter(self.engine) if self.show_drafts else lambda piece: piece.text
        try:
            stream = self.engine.stream([*self.opening, *self.turns, asked], **self.sampling)
            with closing(stream):
                for piece in stream:
                    reply["content"] += piece.text
                    self.usage = piece.usage
                    print(show(piece), end="", flush=True)
        except KeyboardInterrupt:
            pass
        except RequestError as error:
            hint = " /reset starts a new conversation." if self.turns else ""
            raise RequestError(f"{error}{hint}") from None
        print(flush=True)
        self.turns += [asked, reply]


class _DraftPainter:
    """Text lags behind tokens, so each character's origin waits here until it is shown."""

    def __init__(self, engine: "Engine") -> None:
        from mlcspec.text.text_stream import TextStream

        self._text = TextStream(engine.core.tokenizer, [], (), continues_prompt=False)
        self._drafted: deque[bool] = deque()

    def __call__(self, piece: "Output") -> str:
        for token, drafted in zip(piece.token_ids, piece.drafted, strict=True):
            self._drafted += [drafted] * len(self._text.push(token))
        runs = groupby(piece.text, lambda _: bool(self._drafted) and self._drafted.popleft())
        return "".join(
            typer.style("".join(run), fg="green") if drafted else "".join(run)
            for drafted, run in runs
        )


def _describe(usage: "Usage") -> str:
    return (
        f"prefill: {usage.prefill_tokens_per_s:.1f} tokens/s, {usage.prompt_tokens} tokens "
        f"({usage.cached_tokens} cached)\n"
        f"decode: {usage.decode_tokens_per_s:.1f} tokens/s, {usage.completion_tokens} tokens "
        f"in {usage.verify_rounds + 1} rounds\n"
        f"drafts: {usage.accepted_tokens} of {usage.drafted_tokens} tokens accepted\n"
        f"seed: {usage.seed}"
    )
