"""The flags that the stages share."""

from pathlib import Path
from typing import Annotated

import typer

Checkpoint = Annotated[
    str,
    typer.Argument(
        help="A checkpoint's folder or config.json, a GGUF file, a hub id (org/repo, or "
        "org/repo:Q4_K_M) or ollama:name:tag."
    ),
]
Quantization = Annotated[
    str | None,
    typer.Option(
        help="q4 (the default), q5, q6, q8, q4f16_1, q8f16_1, q0f16, q0bf16, q0f32, or native, "
        "which keeps the file's own weights (the default for GGUF, AWQ and GPTQ). Embedding "
        "models default to q8, and rerankers to q0f16."
    ),
]
_LORA = "A PEFT LoRA adapter to merge into the model."
Lora = Annotated[str | None, typer.Option(metavar="DIR|ID", help=_LORA)]
# MLC-LLM has this flag on convert_weight alone.
LoraOrMlcFlag = Annotated[
    str | None, typer.Option("--lora", "--lora-adapter", metavar="DIR|ID", help=_LORA)
]
OutputFolder = Annotated[
    Path, typer.Option("--output", "-o", help="The model's folder, created if it is missing.")
]
ModelType = Annotated[
    str, typer.Option(help="auto (told by the tensors), llama, dflash, eagle or medusa.")
]
