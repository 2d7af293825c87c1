"""The families of language models, by the model_type of their configs."""

from mlcspec.loaders.families.gemma import Gemma2, Gemma3, Gemma4, Gemma4Unified
from mlcspec.loaders.families.gpt_oss import GptOss
from mlcspec.loaders.families.granite import Granite
from mlcspec.loaders.families.llama import Llama
from mlcspec.loaders.families.mistral import Ministral3, Mistral
from mlcspec.loaders.families.phi import Phi3
from mlcspec.loaders.families.qwen import (
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Qwen3Next,
    Qwen3Vl,
    Qwen25Vl,
    Qwen35,
    Qwen35Moe,
)
from mlcspec.loaders.families.smollm import SmolLM3

FAMILIES = {
    family.model_type: family
    for family in (
        *(Llama, Mistral, Ministral3, Phi3, Granite, SmolLM3, GptOss),
        *(Qwen2, Qwen25Vl, Qwen3, Qwen3Vl, Qwen3Moe, Qwen3Next, Qwen35, Qwen35Moe),
        *(Gemma2, Gemma3, Gemma4, Gemma4Unified),
    )
}
# Models that also see images, each with the type that its text_config has unless it says.
MULTIMODAL = {
    "idefics3": Llama.model_type,
    "mistral3": Mistral.model_type,
    "gemma3": Gemma3.model_type,
    "gemma4": Gemma4.model_type,
    "gemma4_unified": Gemma4Unified.model_type,
    "qwen2_5_vl": Qwen25Vl.model_type,
    "qwen3_vl": Qwen3Vl.model_type,
    "qwen3_5": Qwen35.model_type,
    "qwen3_5_moe": Qwen35Moe.model_type,
}
# Those that are mostly published inside them.
TEXT_MODELS = {*MULTIMODAL.values(), Ministral3.model_type} - {Llama.model_type}
LANGUAGE_MODEL_TYPES = tuple(sorted([*FAMILIES, *MULTIMODAL]))
