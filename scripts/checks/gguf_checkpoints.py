"""The tiny checkpoints of tests/data/families, made again in a form that llama.cpp can take.

Its K types need widths of 256, its converter needs a tokenizer of the family's kind, and its files
have no key for some of the fixtures' settings.
"""

import json
import runpy
import sys
from functools import partial
from pathlib import Path

import torch
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, trainers
from tokenizers import pre_tokenizers as splitters
from transformers import AutoConfig, AutoModelForCausalLM, GemmaTokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35

ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(ROOT / "scripts" / "tools"))
FIXTURES = runpy.run_path(str(ROOT / "scripts/tools/make_family_fixtures"))
CORPUS = [path.read_text() for path in (ROOT / "README.md", ROOT / "docs/architecture.md")]
TOKENS, ROWS = 1000, 1024  # so the embedding is padded, as most are

WIDE = {"hidden_size": 256, "intermediate_size": 256, "vocab_size": ROWS}
WIDE |= {"bos_token_id": 1, "eos_token_id": 2, "max_position_embeddings": 512}
NO_WINDOW = {"sliding_window": None}
DELTA_NET = {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 32}
LLAMA3_ROPE |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA4 = {"vocab_size_per_layer_input": ROWS, "num_kv_shared_layers": 0}
GEMMA4_ROPE = FIXTURES["gemma4_rope"]()
GPT_OSS_ROPE = FIXTURES["GPT_OSS_ROPE"] | {"truncate": True}  # llama.cpp ignores the key
# name: (its fixture, its tokenizer, what is changed)
CHECKPOINTS = {
    "llama3": ("odd_llama", "llama-bpe", {"head_dim": 64, "rope_scaling": LLAMA3_ROPE}),
    "odd_llama": ("odd_llama", "sentencepiece", {}),
    "mistral": ("mistral", "sentencepiece", NO_WINDOW),
    "ministral3": ("ministral3", "tekken", {}),
    "phi3": ("phi3", "sentencepiece", NO_WINDOW | {"num_attention_heads": 16}),
    "granite": ("granite", "refact", {}),
    "smollm3": ("smollm3", "smaug-bpe", {}),
    "qwen2": ("qwen2", "qwen2", {"use_sliding_window": False, "head_dim": 64}),
    "qwen3": ("qwen3", "qwen2", {}),
    "yarn": ("yarn", "qwen2", {}),
    "qwen3_moe": ("qwen3_moe", "qwen2", {"mlp_only_layers": [], "norm_topk_prob": True}),
    "qwen3_5": ("qwen3_5", "qwen35", DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe", "qwen35", DELTA_NET | {"shared_expert_intermediate_size": 32}),
    "gemma2": ("gemma2", "gemma", {"query_pre_attn_scalar": 16}),
    "gemma3": (
        "gemma3",
        "gemma",
        {"query_pre_attn_scalar": 8, "sliding_window_pattern": 6, "num_hidden_layers": 6},
    ),
    "gemma4": (
        "gemma4",
        "gemma4",
        GEMMA4
        | {"num_kv_shared_layers": 2, "num_hidden_layers": 4}
        | {"layer_types": ["sliding_attention", "full_attention"] * 2},
    ),
    "gemma4_moe": (
        "gemma4_moe",
        "gemma4",
        GEMMA4 | GEMMA4_ROPE | {"layer_types": ["sliding_attention", "full_attention"]},
    ),
    "gemma4_unified": ("gemma4_unified", "gemma4", {"num_kv_shared_layers": 0} | GEMMA4_ROPE),
    "qwen2_5_vl": ("qwen2_5_vl", "qwen2", {"num_attention_heads": 16, "rope_theta": 1e6}),
    "qwen3_vl": ("qwen3_vl", "qwen2", {"rope_theta": 5e5}),
    "qwen3_next": ("qwen3_next", "qwen2", DELTA_NET | {"mlp_only_layers": []}),
    "gpt_oss": ("gpt_oss", "gpt-4o", {"head_dim": 64, "rope_scaling": GPT_OSS_ROPE}),
}
LLAMA3 = TikTokenConverter().pattern
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PATTERNS = {"llama-bpe": LLAMA3, "smaug-bpe": LLAMA3, "tekken": TEKKEN}
PATTERNS |= {"qwen2": QWEN2, "qwen35": QWEN35, "refact": None}
_ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERNS["gpt-4o"] = TEKKEN.replace("]+|[^", f"]+{_ENDING}|[^").replace(
    r"|\p{N}|", _ENDING + r"|\p{N}{1,3}|"
)


def write(name, folder, tokens):
    """Returns transformers' logits, and the tokens with any that routers would tie on redrawn."""
    fixture, _, changes = CHECKPOINTS[name]
    settings = FIXTURES["MODELS"][fixture][0] | WIDE | changes
    config, generator = FIXTURES["config_of"](settings), torch.Generator().manual_seed(0)
    model = FIXTURES["seeded_model"](config, generator)
    model.save_pretrained(folder)
    if name == "gpt_oss":
        FIXTURES["to_mxfp4"](folder / "model.safetensors")
    else:
        config.pop("quantization_config", None)
    reference = FIXTURES["loaded"](folder, {"architectures": [type(model).__name__], **config})
    if "linear_num_key_heads" in settings:
        seeded = partial(FIXTURES["seeded"], family="qwen3_5", generator=generator)
        FIXTURES["drafts"].WithMtp(folder, seeded)
    FIXTURES["avoid_ties"](reference, tokens := torch.tensor(tokens), generator)
    with torch.no_grad():
        return reference(tokens[None]).logits[0].numpy(), tokens.tolist()


def write_assistant(folder):
    """Without clusters of tokens, which the converter drops."""
    config = json.loads((FIXTURES["FOLDER"] / "gemma4_assistant/config.json").read_text())
    config |= {"use_ordered_embeddings": False, "backbone_hidden_size": WIDE["hidden_size"]}
    config["text_config"]["vocab_size"] = ROWS
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config))
    FIXTURES["seeded"](model, "gemma4", torch.Generator().manual_seed(0)).save_pretrained(folder)


def write_tokenizer(kind, folder):
    """Returns its function from a text to ids."""
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>"}
    settings |= {"eos_token": "</s>"}
    if kind in PATTERNS:
        tokenizer = byte_level(kind)
    else:
        pieces = sentencepiece(folder, kind)
        settings["tokenizer_class"] = "LlamaTokenizer"
        if kind == "gemma4":
            tokenizer = GemmaTokenizer.from_pretrained(folder).backend_tokenizer
            tokenizer.add_special_tokens([f"<unused{n}>" for n in range(ROWS - TOKENS)])
            settings = {"tokenizer_class": "GemmaTokenizer"}
            (folder / "tokenizer.model").unlink()
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if kind in ("sentencepiece", "gemma"):
        return pieces.encode
    tokenizer.save(str(folder / "tokenizer.json"))
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def byte_level(kind):
    tokenizer = Tokenizer(models.BPE(ignore_merges=kind in ("llama-bpe", "smaug-bpe", "tekken")))
    pattern = PATTERNS[kind]
    first = splitters.Split(Regex(pattern), "isolated") if pattern else splitters.Digits(True)
    as_bytes = splitters.ByteLevel(add_prefix_space=False, use_regex=not pattern)
    tokenizer.pre_tokenizer = splitters.Sequence([first, as_bytes])
    tokenizer.normalizer = normalizers.NFC() if kind.startswith("qwen") else None
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TOKENS,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=splitters.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    return tokenizer


def sentencepiece(folder, kind):
    symbols = ["\n", "\n\n", "▁▁", "▁▁▁"] * (kind == "gemma")
    gemma = {"add_dummy_prefix": False, "user_defined_symbols": symbols}
    gemma |= {"bos_piece": "<bos>", "eos_piece": "<eos>", "control_symbols": ["<pad>", "<mask>"]}
    SentencePieceTrainer.train(
        sentence_iterator=(line for text in CORPUS for line in text.splitlines()),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=TOKENS,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
        **gemma if kind.startswith("gemma") else {"control_symbols": ["<|endoftext|>"]},
    )
    pieces = SentencePieceProcessor(str(folder / "tokenizer.model"))
    if symbols:  # as it is published, and where the converter finds the user's symbols
        added = {pieces.piece_to_id(text): text for text in symbols}
        (folder / "added_tokens.json").write_text(json.dumps({t: i for i, t in added.items()}))
    return pieces
