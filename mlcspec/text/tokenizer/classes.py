"""How each of transformers' tokenizer classes splits text.

That counts for SentencePiece vocabularies, and for vocab.json, which states no splitting. A
byte-level tokenizer.json is how the model was trained, and is often named under a wrong class.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

SPACE = "▁"
Settings = Mapping[str, Any]  # tokenizer_config.json

QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Qwen3.5 keeps combining marks inside words.
QWEN35_WORDS = QWEN_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
QWEN35_TYPES = ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text")


@dataclass(frozen=True)
class TokenizerClass:
    byte_level: bool  # the kind of vocabulary that it is for
    set_splitting: Callable[[Tokenizer, Settings], None]
    default_tokens: Mapping[str, str]
    adds_bos: bool = False  # to a tokenizer.model, if add_bos_token does not say


def pieces_decoder(strip_space: bool) -> decoders.Decoder:
    steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    return decoders.Sequence([*steps, decoders.Strip(" ", left=1)] if strip_space else steps)


def merges_by_score(scores: Mapping[str, float]) -> list[tuple[str, str]]:
    """SentencePiece stores no merges: it joins the neighbours that make the best-scoring piece."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _llama(tokenizer: Tokenizer, settings: Settings) -> None:
    """A legacy tokenizer puts a space after every added token, a newer one only at the start."""
    spaced = bool(settings.get("add_prefix_space", True))
    where = "never" if not spaced else "always" if settings.get("legacy") else "first"
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(SPACE, where, split=False)
    tokenizer.decoder = pieces_decoder(spaced)


def _code_llama(tokenizer: Tokenizer, settings: Settings) -> None:
    _llama(tokenizer, {**settings, "legacy": False})


def _gemma(tokenizer: Tokenizer, settings: Settings) -> None:
    tokenizer.normalizer = normalizers.Replace(" ", SPACE)
    tokenizer.pre_tokenizer = None
    tokenizer.decoder = pieces_decoder(strip_space=False)


def _bert(tokenizer: Tokenizer, settings: Settings) -> None:
    if isinstance(tokenizer.model, models.WordPiece):
        strips = settings.get("strip_accents")
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=bool(settings.get("tokenize_chinese_chars", True)),
            strip_accents=None if strips is None else bool(strips),
            lowercase=bool(settings.get("do_lower_case", True)),
        )
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = decoders.WordPiece()


def _xlm_roberta(tokenizer: Tokenizer, settings: Settings) -> None:
    """Space at the end of a text makes no token."""
    where = "always" if settings.get("add_prefix_space", True) else "never"
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(SPACE, where)]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)


def _gpt2(tokenizer: Tokenizer, settings: Settings) -> None:
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(bool(settings.get("add_prefix_space")))
    tokenizer.decoder = decoders.ByteLevel()


def _gpt_neox(tokenizer: Tokenizer, settings: Settings) -> None:
    _gpt2(tokenizer, settings)
    tokenizer.normalizer = normalizers.NFC()


def _qwen(pattern: str, tokenizer: Tokenizer, settings: Settings) -> None:
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    spaced = bool(settings.get("add_prefix_space"))
    tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [words, pre_tokenizers.ByteLevel(add_prefix_space=spaced, use_regex=False)]
    )
    tokenizer.decoder = decoders.ByteLevel()


def _tokens(**texts: str) -> dict[str, str]:
    return {f"{name}_token": text for name, text in texts.items()}


_END = "<|endoftext|>"
_GPT2_TOKENS = _tokens(bos=_END, eos=_END, unk=_END)
_QWEN_TOKENS = _tokens(eos=_END, unk=_END, pad=_END)
SENTENCEPIECE_TOKENS = _tokens(bos="<s>", eos="</s>", unk="<unk>")
CLASSES = {
    "LlamaTokenizer": TokenizerClass(False, _llama, SENTENCEPIECE_TOKENS),
    "CodeLlamaTokenizer": TokenizerClass(False, _code_llama, SENTENCEPIECE_TOKENS, adds_bos=True),
    "GemmaTokenizer": TokenizerClass(
        False, _gemma, _tokens(bos="<bos>", eos="<eos>", unk="<unk>", pad="<pad>", mask="<mask>")
    ),
    "BertTokenizer": TokenizerClass(
        False, _bert, _tokens(unk="[UNK]", sep="[SEP]", pad="[PAD]", cls="[CLS]", mask="[MASK]")
    ),
    "XLMRobertaTokenizer": TokenizerClass(False, _xlm_roberta, SENTENCEPIECE_TOKENS),
    "GPT2Tokenizer": TokenizerClass(True, _gpt2, _GPT2_TOKENS),
    "CodeGenTokenizer": TokenizerClass(True, _gpt2, _GPT2_TOKENS),
    "GPTNeoXTokenizer": TokenizerClass(True, _gpt_neox, _GPT2_TOKENS | _tokens(pad="<|padding|>")),
    "Qwen2Tokenizer": TokenizerClass(True, partial(_qwen, QWEN_WORDS), _QWEN_TOKENS),
    "Qwen3_5Tokenizer": TokenizerClass(True, partial(_qwen, QWEN35_WORDS), _QWEN_TOKENS),
}

# By model type. Published checkpoints of these often name a wrong class, which is overruled.
_OVERRULED = {"qwen2": "Qwen2Tokenizer"} | dict.fromkeys(
    ("granite", "ministral", "ministral3", "mistral", "mistral3", "phi3"), "TokenizersBackend"
)
_OVERRULED |= dict.fromkeys(QWEN35_TYPES, "Qwen3_5Tokenizer")
_USUAL = dict.fromkeys(("qwen2_5_vl", "qwen3", "qwen3_next", "qwen3_vl"), "Qwen2Tokenizer")
_USUAL |= dict.fromkeys(("gemma2", "gemma3", "gemma3_text"), "GemmaTokenizer")
_USUAL |= {"bert": "BertTokenizer", "xlm-roberta": "XLMRobertaTokenizer"}


def stated_class(settings: Settings, config: Settings) -> str:
    """Empty if the files name none. `config` is the model's config.json."""
    stated = settings.get("tokenizer_class") or config.get("tokenizer_class") or ""
    return str(stated).removesuffix("Fast")


def find_class(settings: Settings, config: Settings) -> TokenizerClass | None:
    """None if the tokenizer's files are taken as they are."""
    family = str(config.get("model_type"))
    name = _OVERRULED.get(family) or stated_class(settings, config) or _USUAL.get(family, "")
    return CLASSES.get(name)
