"""Stand-ins for Ollama's templates, which are in Go's language or are code of its own."""

from mlcspec.templates import source_of

# The first whose marker is in the template, or in the renderer's name: (marker, file, its opening).
_BOS = "{{- bos_token -}}\n"
_STAND_INS = (
    ("gemma4-large", "gemma-4", _BOS + "{% set closes_thought = true %}\n"),
    ("gemma4", "gemma-4", _BOS),
    ("<|turn>", "gemma-4", _BOS),
    ("qwen3.5", "qwen3.5", ""),
    ("<|channel|>", "harmony", ""),
    ("<start_of_turn>", "gemma", _BOS),
    ("<|start_header_id|>", "llama-3", _BOS),
    ("<|im_sep|>", "", ""),  # Phi-4's, which only looks like ChatML
    ("<|im_start|>", "qwen3", ""),
    ("[SYSTEM_PROMPT]", "mistral-3", _BOS),
    ("<<SYS>>", "llama-2", _BOS),
    ("[INST]", "mistral", _BOS),
)


def stand_in(template: str) -> str | None:
    """Jinja that writes the same turns. It has no tools."""
    for marker, file, opening in _STAND_INS:
        if marker in template:
            return opening + source_of(file) if file else None
    return None
