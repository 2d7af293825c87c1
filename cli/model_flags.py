"""The flags of every command that runs a model. Take them as one parameter: `flags: ModelFlags`."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from mlcspec.engine.engine import Engine


def _option(*names: str, help: str, metavar: str | None = None) -> Any:
    return typer.Option(*names, help=help, metavar=metavar, rich_help_panel="Model")


_OLDER = typer.Option(hidden=True)


@dataclass(frozen=True)
class ModelFlags:
    model: Annotated[
        str,
        typer.Argument(help="A converted folder; or a checkpoint or hub id, built into the cache."),
    ]
    model_lib: Annotated[
        Path | None,
        _option("--model-lib", metavar="FILE", help="The compiled library. Default: cached."),
    ] = None
    additional_models: Annotated[
        list[str] | None,
        _option(metavar="PATH[,LIB]", help="The draft: a small model, a head, or an assistant."),
    ] = None
    speculative_mode: Annotated[
        str, _option(help="auto, disable, lookup, small_draft, eagle, medusa or mtp.")
    ] = "auto"
    device: Annotated[
        str, _option(metavar="KIND[:INDEX]", help="auto, cpu, cuda, opencl, vulkan or android.")
    ] = "auto"
    mode: Annotated[
        str, _option(help="Requests run at once: interactive (1), local (8) or server (many).")
    ] = "local"
    quantization: Annotated[
        str | None,
        _option(help="For a model that is not converted yet. Default: its library's, or q4."),
    ] = None
    calibration: Annotated[
        str | None,
        _option(metavar="FILE|none", help="Likewise: text to calibrate on. Default: built in."),
    ] = None
    conv_template: Annotated[
        str | None, _option(help="A conversation template, in place of the model's own.")
    ] = None
    prefix_cache_mode: Annotated[str, _option(help="radix or disable.")] = "radix"
    prefix_cache_dir: Annotated[
        Path | None, _option(metavar="DIR", help="Keep long prefixes here, across restarts.")
    ] = None
    prefix_cache_gb: Annotated[float, _option(help="The most that folder may hold.")] = 10.0
    overrides: Annotated[
        str | None,
        _option(
            metavar="KEY=VALUE;...",
            help="max_num_sequence, max_total_seq_length, context_window_size, prefill_chunk_size, "
            "gpu_memory_utilization, spec_draft_length, spec_tree_width, spec_tree_nodes, threads.",
        ),
    ] = None
    # MLC-LLM's spellings until May 2024.
    model_lib_path: Annotated[Path | None, _OLDER] = None
    max_batch_size: Annotated[str | None, _OLDER] = None
    max_total_seq_length: Annotated[str | None, _OLDER] = None
    prefill_chunk_size: Annotated[str | None, _OLDER] = None
    gpu_memory_utilization: Annotated[str | None, _OLDER] = None
    spec_draft_length: Annotated[str | None, _OLDER] = None

    def engine_arguments(self) -> dict[str, Any]:
        older = {
            "max_num_sequence": self.max_batch_size,
            "max_total_seq_length": self.max_total_seq_length,
            "prefill_chunk_size": self.prefill_chunk_size,
            "gpu_memory_utilization": self.gpu_memory_utilization,
            "spec_draft_length": self.spec_draft_length,
        }
        overrides = [self.overrides, *(f"{key}={value}" for key, value in older.items() if value)]
        return {
            "model": self.model,
            "device": self.device,
            "model_lib": self.model_lib or self.model_lib_path,
            "additional_models": self.additional_models or (),
            "speculative_mode": self.speculative_mode,
            "mode": self.mode,
            "quantization": self.quantization,
            "calibration": self.calibration,
            "conv_template": self.conv_template,
            "prefix_cache_mode": self.prefix_cache_mode,
            "prefix_cache_dir": self.prefix_cache_dir,
            "prefix_cache_gb": self.prefix_cache_gb,
            "overrides": ";".join(filter(None, overrides)),
        }

    def open(self, **changes: Any) -> "Engine":
        """`changes` replace arguments of Engine."""
        from mlcspec.engine.engine import Engine

        if changes.get("prefix_cache_mode") == "disable":  # a measurement's choice, not the user's
            changes["prefix_cache_dir"] = None
        return Engine(**self.engine_arguments() | changes)
