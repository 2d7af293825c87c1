"""Well-known targets, and the drafts that are published for them. Nothing here downloads one."""

_DEEPSPEC = "dspark_{}_block7", "dflash_{}_block7", "eagle3_{}_ttt7"
_WITH_DFLASH = (
    *(f"Qwen/Qwen3.5-{size}" for size in ("4B", "9B", "27B", "35B-A3B", "122B-A10B", "397B-A17B")),
    *(f"Qwen/Qwen3.6-{size}" for size in ("27B", "35B-A3B")),
    "Qwen/Qwen3-Coder-Next",
    "openai/gpt-oss-20b",
    "openai/gpt-oss-120b",
)


def _deepspec(target: str) -> list[str]:
    return [f"deepseek-ai/{name.format(target)}" for name in _DEEPSPEC]


def _z_lab(target: str) -> str:
    return f"z-lab/{target.partition('/')[2]}-DFlash"


# The first is the one to suggest.
DRAFTS = {
    **{target: [_z_lab(target)] for target in _WITH_DFLASH},
    "Qwen/Qwen3.8-27B": ["z-lab/Qwen3.8-27B-DFlash2", "RadixArk/Qwen3.8-27B-DSpark"],
    "Qwen/Qwen3-4B": ["z-lab/Qwen3-4B-DFlash-b16", *_deepspec("qwen3_4b")],
    "Qwen/Qwen3-8B": ["z-lab/Qwen3-8B-DFlash-b16", *_deepspec("qwen3_8b")],
    "Qwen/Qwen3-14B": _deepspec("qwen3_14b"),
    "Qwen/Qwen3-Coder-30B-A3B-Instruct": ["z-lab/Qwen3-Coder-30B-A3B-DFlash"],
    "google/gemma-4-E2B-it": ["google/gemma-4-E2B-it-assistant"],
    "google/gemma-4-E4B-it": ["google/gemma-4-E4B-it-assistant"],
    "google/gemma-4-12B-it": [
        *_deepspec("gemma4_12b"),
        "z-lab/gemma4-12B-it-DFlash",
        "google/gemma-4-12B-it-assistant",
    ],
    "google/gemma-4-26B-A4B-it": [
        "z-lab/gemma-4-26B-A4B-it-DFlash",
        "google/gemma-4-26B-A4B-it-assistant",
    ],
    "google/gemma-4-31B-it": ["z-lab/gemma-4-31B-it-DFlash", "google/gemma-4-31B-it-assistant"],
    "meta-llama/Llama-3.1-8B-Instruct": ["z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat"],
    "meta-llama/Llama-3.3-70B-Instruct": ["yuhuili/EAGLE3-LLaMA3.3-Instruct-70B"],
}


def target_of(draft: str) -> str | None:
    """From a draft's hub id, or from the path of a copy that has kept its name."""
    parts = {*draft.lower().replace("--", "/").split("/")}
    for target, drafts in DRAFTS.items():
        if any(name.partition("/")[2].lower() in parts for name in drafts):
            return target
    return None
