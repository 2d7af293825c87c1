"""`mlcspec perplexity`: how well a model predicts a text, and what quantizing it costs."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from mlcspec.cli.model_flags import ModelFlags
from mlcspec.engine.setup.options import MEDIA_OPTIONS
from mlcspec.errors import MlcspecError
from mlcspec.host.files import read_utf8

# Scoring reads plain text, one window at a time, and generates nothing.
MOOT_FLAGS = (
    "additional_models",
    "speculative_mode",
    "mode",
    "conv_template",
    "prefix_cache_mode",
    "max_batch_size",
    "spec_draft_length",
    *MEDIA_OPTIONS,
)


def perplexity(
    flags: ModelFlags,
    text: Annotated[Path, typer.Option(metavar="FILE", help="The text to score, in UTF-8.")],
    window: Annotated[
        int, typer.Option(min=2, help="Tokens read at once. Windows overlap by half.")
    ] = 512,
    reference: Annotated[
        str | None,
        typer.Option(
            "--against", metavar="MODEL", help="Also report KL divergence and top-1 agreement."
        ),
    ] = None,
    reference_quantization: Annotated[
        str | None, typer.Option(help="For a reference that is not converted yet. Default: q0f16.")
    ] = None,
) -> None:
    """Measure perplexity on a text, alone or against a reference."""
    from mlcspec.bench.perplexity import measure
    from mlcspec.loaders.lora.adapted import find_model

    if reference_quantization and not reference:
        raise MlcspecError("--reference-quantization needs --against, the model to compare with.")
    content = read_utf8(text)
    if reference and not find_model(reference).file("mlc-chat-config.json"):
        reference_quantization = reference_quantization or "q0f16"
    plain = {"speculative_mode": "disable", "mode": "interactive"}
    with ExitStack() as stack:
        engines = [stack.enter_context(flags.open(**plain))]
        if reference:
            other = {"model": reference, "model_lib": None, "quantization": reference_quantization}
            other["calibration"] = other["lora"] = None
            engines.append(stack.enter_context(flags.open(**plain | other)))
        scores = measure(content, window, *engines)

    print(f"Tokens scored         {scores.tokens}")
    print(f"Perplexity            {scores.perplexity:.4f}")
    if reference:
        print(f"Reference perplexity  {scores.reference_perplexity:.4f}")
        print(f"KL divergence         {scores.kl_divergence:.6f} nats a token")
        print(f"Top-1 agreement       {scores.top1_agreement:.2%}")
