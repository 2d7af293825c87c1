"""The `mlcspec` command. Each command imports what it needs when it runs, so `--help` is quick."""

from collections.abc import Sequence
from typing import Annotated

import typer

from mlcspec.cli import (
    bench,
    cache,
    chat,
    compile,
    convert_weight,
    doctor,
    gen_config,
    perplexity,
    pull,
    serve,
    train_draft,
)
from mlcspec.cli.flags import add_command
from mlcspec.cli.terminal import plain_messages
from mlcspec.engine.setup.options import MEDIA_OPTIONS

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)

add_command(app, convert_weight.convert_weight)
add_command(app, gen_config.gen_config)
add_command(app, compile.compile)
add_command(app, serve.serve)
add_command(app, pull.pull, without=pull.MOOT_FLAGS)
add_command(app, chat.chat, without=chat.MOOT_FLAGS)
add_command(app, bench.bench, without=MEDIA_OPTIONS)
add_command(app, perplexity.perplexity, without=perplexity.MOOT_FLAGS)
add_command(app, train_draft.train_draft)
add_command(app, doctor.doctor)
app.add_typer(cache.app, name="cache")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print("mlcspec", version("mlcspec"))
        raise typer.Exit


@app.callback()
def _mlcspec(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Compile language models with Apache TVM and serve them with exact speculative decoding."""


def main(arguments: Sequence[str] | None = None) -> None:
    with plain_messages():
        app(arguments, prog_name="mlcspec")
