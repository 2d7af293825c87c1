"""`perplexity` tokenizes a slice at a time, and must get the tokens of the whole."""

import random

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from mlcspec.bench import perplexity

WORDS = ["the", " town", "  ", "\n", "\n\n", " 2024", "it's", "漢字", "🙂", ".\n", "<s>"]


@pytest.mark.parametrize(
    "splitting",
    [pre_tokenizers.ByteLevel(False), pre_tokenizers.Metaspace("▁", "first", split=False)],
    ids=["bytes", "pieces"],
)
def test_a_cut_changes_no_token_wherever_it_falls(splitting, monkeypatch):
    text = "".join(random.Random(0).choices(WORDS, k=3000))
    tokenizer, lengths = Tokenizer(models.BPE()), []
    tokenizer.pre_tokenizer = splitting
    trainer = trainers.BpeTrainer(vocab_size=80, special_tokens=["<s>"], show_progress=False)
    tokenizer.train_from_iterator([text], trainer)

    def tokenize(text):
        lengths.append(len(text))
        return [0, *tokenizer.encode(text).ids]

    monkeypatch.setattr(perplexity, "SLICE", 17)
    monkeypatch.setattr(perplexity, "OVERLAP", 64)
    tokens = perplexity.in_slices(text, tokenize)
    assert max(lengths) == 17 + 64
    assert list(tokens) == tokenize(text)
