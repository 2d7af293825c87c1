"""`mlcspec chat`: a conversation in the terminal, or from a pipe."""

import io
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from mlcspec.cli.model_flags import ModelFlags
from mlcspec.errors import ImageError, MlcspecError, RequestError
from mlcspec.log import logger

if TYPE_CHECKING:
    from mlcspec.api.conversation import Turn
    from mlcspec.api.generation import Generation
    from mlcspec.engine.engine import Engine
    from mlcspec.engine.types import Sampling, Usage

MOOT_FLAGS = ("allowed_media_domains", "allowed_local_media_path")  # the user names each file


def _flag(text: str) -> bool:
    return {"true": True, "false": False}[text.lower()]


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
    "speculative": _flag,
    "thinking": _flag,
}
_HELP = f"""\
/set KEY=VALUE;...  change {", ".join(_SETTINGS)}
/image FILE...      show these with the next message
/stats              speed and drafting of the last answer
/reset              start a new conversation
/help               show this
/exit               leave, as Ctrl-D does. Ctrl-C stops an answer"""


def chat(
    flags: ModelFlags,
    prompt: Annotated[str | None, typer.Option(help="Answer this, then exit.")] = None,
    image: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Show it with the first message.")
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    settings: Annotated[
        str, typer.Option("--set", metavar="KEY=VALUE;...", help="As /set: temperature=0;seed=1.")
    ] = "",
    show_drafts: Annotated[
        bool, typer.Option("--show-drafts", help="Colour the tokens that a draft supplied.")
    ] = False,
) -> None:
    """Chat with a model. From a pipe, each line is a turn."""
    chosen = _parse_settings(settings)
    opening = [{"role": "system", "content": system}] if system else []
    images = [*map(_image_part, image or ())]
    with flags.open() as engine:
        _sampling(engine, chosen)  # a wrong value is refused now, not at every question
        conversation = _Conversation(engine, opening, chosen, show_drafts)
        conversation.attach(images)
        if prompt is not None:
            conversation.answer(prompt)
            return
        for line in _lines():
            try:
                conversation.obey(line) if line.startswith("/") else conversation.answer(line)
            except RequestError as error:
                if not sys.stdin.isatty():  # later lines count on this one
                    raise
                logger.error(error)


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() editing and history)
        logger.info("/help lists the commands.")
    elif isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(encoding="utf-8-sig")
    while True:
        try:
            line = input(">>> " if interactive else "").strip()
        except KeyboardInterrupt:
            logger.info("\nTo leave, type /exit or press Ctrl-D.")
            continue
        except UnicodeDecodeError:
            raise MlcspecError("The input is not UTF-8 text. Save it as UTF-8.") from None
        except EOFError:
            return
        if line == "/exit":
            return
        if line:
            yield line


def _named_files(text: str) -> list[Path]:
    """One name as it is, or several as a shell reads them, which is how terminals drop files."""
    with suppress(ValueError):  # a lone quote
        if not _is_file(text) and any(map(_is_file, names := shlex.split(text))):
            return [*map(Path, names)]
    return [Path(text)] if text else []


def _is_file(name: str) -> bool:
    return os.path.isfile(os.path.expanduser(name))


def _image_part(path: Path) -> dict[str, Any]:
    """It is read now, so that the conversation keeps it whatever becomes of the file."""
    from mlcspec.vision.picture import Picture
    from mlcspec.vision.sources import read_file

    try:
        return {"type": "image", "image": Picture.read(read_file(path)).data}
    except ImageError as error:
        raise RequestError(f"{path} {error}") from None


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
    settings: dict[str, Any]
    show_drafts: bool
    turns: list[dict[str, Any]] = field(default_factory=list)
    images: list[dict[str, Any]] = field(default_factory=list)  # for the next question
    usage: "Usage | None" = None

    def attach(self, images: list[dict[str, Any]]) -> None:
        if images:
            self.engine.core.picture_tokens()  # a model that cannot see says so now
        self.images += images

    def obey(self, line: str) -> None:
        command, _, argument = line.partition(" ")
        match command:
            case "/help":
                print(_HELP)
            case "/reset":
                self.turns.clear()
                self.images.clear()
            case "/image":
                if not (paths := _named_files(argument.strip())):
                    raise RequestError("Name a file, as in /image photo.jpg.")
                self.attach([*map(_image_part, paths)])
            case "/set":
                changed = self.settings | _parse_settings(argument)
                values = changed | vars(_sampling(self.engine, changed))
                self.settings = changed
                logger.info("; ".join(f"{key}={values.get(key)}" for key in _SETTINGS))
            case "/stats":
                print(_describe(self.usage) if self.usage else "No answer has finished yet.")
            case _ if _is_file(str(_named_files(line)[0])):
                raise RequestError("That is a file. To show it, write /image before its name.")
            case _:
                raise RequestError(f"There is no command {command}. /help lists them.")

    def answer(self, question: str) -> None:
        """An answer that Ctrl-C cuts short stays in the conversation, as far as it got."""
        from mlcspec.api.content import together
        from mlcspec.api.conversation import Turn
        from mlcspec.text.replies.parts import Reasoning
        from mlcspec.text.tools import Call

        asked, reply = Turn("user", together([self.images, question])), Turn("assistant")
        self.images, answer = [], ""  # a refused image would have the next question refused too
        try:
            with closing(self._start(asked).steps()) as steps:
                for step in steps:
                    for part, guessed_by in step.released:
                        assert not isinstance(part, Call)  # no tools are offered
                        colour = "green" if guessed_by and self.show_drafts else None
                        if isinstance(part, Reasoning):
                            reply.reasoning_content += part.text
                            _show_reasoning(part.text, colour)
                            continue
                        if reply.reasoning_content and not answer:
                            _show_reasoning("\n\n", None)
                        answer += part.text
                        shown = typer.style(part.text, colour) if colour else part.text
                        print(shown, end="", flush=True)
                    self.usage = step.output.usage
        except KeyboardInterrupt:
            pass
        except RequestError as error:
            hint = " /reset starts a new conversation." if self.turns else ""
            raise RequestError(f"{error}{hint}") from None
        print(flush=True)
        reply.content = answer
        self.turns += [asked.message(), reply.message()]

    def _start(self, asked: "Turn") -> "Generation":
        from mlcspec.api.generation import Generation
        from mlcspec.api.job import Job

        core, sampling = self.engine.core, _sampling(self.engine, self.settings)
        messages = [*self.opening, *self.turns, asked.message()]
        thinking = self.settings.get("thinking")
        ids, stable, pictures = core.chat_prompt(messages, core.context_size, thinking=thinking)
        job = Job(
            [ids], sampling, stream=True, chat=True, cache_breakpoint=stable, pictures=pictures
        )
        return Generation(core, job)


def _show_reasoning(text: str, colour: str | None) -> None:
    """A pipe gets the answer alone."""
    typer.secho(text, nl=False, err=not sys.stdout.isatty(), fg=colour, dim=True)


def _sampling(engine: "Engine", settings: dict[str, Any]) -> "Sampling":
    return engine.core.sampling(**{key: settings[key] for key in settings.keys() - {"thinking"}})


def _describe(usage: "Usage") -> str:
    return (
        f"prefill: {usage.prefill_tokens_per_s:.1f} tokens/s, {usage.prompt_tokens} tokens "
        f"({usage.cached_tokens} cached)\n"
        f"decode: {usage.decode_tokens_per_s:.1f} tokens/s, {usage.completion_tokens} tokens "
        f"in {usage.verify_rounds + 1} rounds\n"
        f"drafts: {usage.accepted_tokens} of {usage.drafted_tokens} tokens accepted\n"
        f"seed: {usage.seed}"
    )
