"""MLC-LLM's EngineConfig, which stands for arguments of Engine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from mlcspec.engine.setup.options import EngineOptions
from mlcspec.errors import MlcspecError


@dataclass(kw_only=True)
class EngineConfig:
    """None leaves a choice to the engine. docs/migrating.md says which fields have no effect."""

    model: str | None = None
    model_lib: str | None = None
    mode: str | None = None
    additional_models: Sequence[str | tuple[str, str]] = ()
    speculative_mode: str = "auto"
    prefix_cache_mode: str = "radix"
    prefix_cache_dir: str | None = None
    prefix_cache_gb: float | None = None
    kv_cache_dtype: str | None = None
    allowed_media_domains: Sequence[str] = ()
    allowed_local_media_path: str | None = None
    limit_mm_per_prompt: int | None = None
    image_max_tokens: int | None = None
    verbose: bool = True
    # The rest are overrides.
    max_num_sequence: int | None = None
    max_total_sequence_length: int | None = None
    max_single_sequence_length: int | None = None
    prefill_chunk_size: int | None = None
    gpu_memory_utilization: float | None = None
    spec_draft_length: int | None = None
    spec_tree_width: int | None = None
    spec_tree_nodes: int | None = None
    threads: int | None = None
    opt: str | None = None
    kv_cache_page_size: int | None = None
    max_history_size: int | None = None
    prefix_cache_max_num_recycling_seqs: int | None = None
    prefill_mode: str | None = None
    sliding_window_size: int | None = None
    attention_sink_size: int | None = None
    tensor_parallel_shards: int | None = None
    pipeline_parallel_stages: int | None = None


def engine_arguments(config: EngineConfig, **given: Any) -> dict[str, Any]:
    """`given` are MLCEngine's own arguments, three of which the config may repeat."""
    fields = {name: value for name, value in vars(config).items() if value is not None}
    del fields["verbose"]  # the `mlcspec` logger's level decides
    arguments = {name: fields.pop(name) for name in EngineOptions.model_fields if name in fields}
    for name, value in given.items():
        if value is not None and str(arguments.setdefault(name, value)) != str(value):
            raise MlcspecError(
                f"{name} is {value!r}, but {arguments[name]!r} in the EngineConfig. Give it once."
            )
    return arguments | {"overrides": fields}
