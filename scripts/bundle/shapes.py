"""The models that are timed: a target, and an EAGLE head of its width."""

from dataclasses import replace

from mlcspec.loaders.spec import Decoder, Eagle, ModelSpec, Rope


def _pair(hidden, vocabulary, block):
    target = ModelSpec("llama", hidden, vocabulary, 8192, decoder=block)
    head_block = replace(block, layers=1)
    return target, ModelSpec("eagle", hidden, vocabulary, decoder=head_block, eagle=Eagle(hidden))


SHAPES = {
    "llama-3-8b": _pair(4096, 128256, Decoder(32, 32, 8, 128, 14336, 1e-5, Rope(500000.0))),
    "small": _pair(256, 2048, Decoder(2, 4, 1, 128, 512, 1e-5)),
}
