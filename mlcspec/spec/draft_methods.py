"""One record for each draft method. Other code reads the record, and never tests a spec's kind.

A method's parts lie in the layers above this one, and serving must not import the compiler. So a
record names each part as "module:attribute", and the layer that needs it imports it with `part`.
"""

from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, Literal

WHOLE_MODEL = "llama"  # the stored `kind` of any language model, whatever its family


@dataclass(frozen=True, kw_only=True)
class DraftMethod:
    description: str
    mode: str  # its --speculative-mode
    alias: str | None = None  # another name for its mode and its model type
    model_type: str | None  # its --model-type. None: it comes inside its target's files
    tensor_pattern: str | None = None  # for a name that only its checkpoints have
    example: str = ""  # a published one, and how to know it

    loader: str | None  # (config, tensors) -> Checkpoint
    tensors: str  # (spec) -> every stored tensor
    graph: str  # a Graph
    drafter: str  # a ModelDrafter

    # The target's states that it reads: none, the final norm's output, or some layers' inputs.
    taps: Literal["none", "final", "layers"]
    kv: Literal["own", "target", "none"]

    @property
    def in_target(self) -> bool:
        return self.loader is None


def part(name: str | None) -> Any:
    return resolve_name(f"mlcspec.{name}")


# By a spec's `kind`. The first pattern that matches decides.
METHODS = {
    WHOLE_MODEL: DraftMethod(
        description="a whole language model",
        mode="small_draft",
        model_type="llama",
        loader="loaders.families.language_model:load",
        tensors="spec.tensors:language_model",
        graph="compiler.graph:Graph",
        drafter="engine.drafters.small:SmallDrafter",
        taps="none",
        kv="own",
    ),
    "dflash": DraftMethod(
        description="a DFlash or DSpark draft",
        mode="dflash",
        alias="dspark",
        model_type="dflash",
        tensor_pattern=r"(model\.)?hidden_norm\.weight",
        example="z-lab/Qwen3-4B-DFlash-b16, with a hidden_norm.weight tensor",
        loader="loaders.heads.block:load",
        tensors="spec.tensors:block_draft",
        graph="compiler.heads:BlockGraph",
        drafter="engine.drafters.block:BlockDrafter",
        taps="layers",
        kv="own",
    ),
    "eagle3": DraftMethod(
        description="an EAGLE-3 head",
        mode="eagle",
        alias="eagle3",
        model_type="eagle",
        tensor_pattern=r"(model\.)?(midlayer\..*|layers\.0\.hidden_norm\.weight)",
        example="yuhuili/EAGLE3-LLaMA3.1-Instruct-8B, with an fc.weight tensor",
        loader="loaders.heads.eagle:load_eagle3",
        tensors="spec.tensors:eagle3",
        graph="compiler.heads:Eagle3Graph",
        drafter="engine.drafters.eagle:EagleDrafter",
        taps="layers",
        kv="own",
    ),
    "assistant": DraftMethod(
        description="a Gemma 4 assistant",
        mode="mtp",
        model_type="assistant",
        tensor_pattern=r"(model\.)?pre_projection\.weight",
        example="google/gemma-4-E2B-it-assistant, with a pre_projection.weight tensor",
        loader="loaders.heads.assistant:load",
        tensors="spec.tensors:assistant",
        graph="compiler.heads:AssistantGraph",
        drafter="engine.drafters.assistant:AssistantDrafter",
        taps="final",
        kv="target",
    ),
    "eagle": DraftMethod(
        description="an EAGLE head",
        mode="eagle",
        model_type="eagle",
        tensor_pattern=r"(model\.)?fc\.weight",
        example="yuhuili/EAGLE-llama2-chat-7B, with an fc.weight tensor",
        loader="loaders.heads.eagle:load",
        tensors="spec.tensors:eagle",
        graph="compiler.heads:EagleGraph",
        drafter="engine.drafters.eagle:EagleDrafter",
        taps="final",
        kv="own",
    ),
    "medusa": DraftMethod(
        description="a set of Medusa heads",
        mode="medusa",
        model_type="medusa",
        tensor_pattern=r"(?P<prefix>medusa_heads?\.|)"
        r"(?:\d+\.\d+\.linear|(?P<vllm>blocks)\.\d+\.layers\.\d+)\.weight",
        example="FasterDecoding/medusa-vicuna-7b-v1.3, with medusa_lm_head.pt, and "
        "medusa_num_heads and medusa_num_layers in its config",
        loader="loaders.heads.medusa:load",
        tensors="spec.tensors:medusa",
        graph="compiler.heads:MedusaGraph",
        drafter="engine.drafters.medusa:MedusaDrafter",
        taps="final",
        kv="none",
    ),
    "mtp": DraftMethod(
        description="a model's own MTP layer",
        mode="mtp",
        model_type=None,
        loader=None,
        tensors="spec.tensors:mtp",
        graph="compiler.heads:MtpGraph",
        drafter="engine.drafters.eagle:EagleDrafter",
        taps="final",
        kv="own",
    ),
}
ALIASES = {method.alias: kind for kind, method in METHODS.items() if method.alias}
