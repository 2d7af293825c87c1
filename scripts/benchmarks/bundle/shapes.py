"""The models that are timed, and the sizes at which they are."""

from dataclasses import dataclass, replace

from mlcspec.spec.block_draft import BlockDraft
from mlcspec.spec.layers import Attention, Layer, Mlp, Rope
from mlcspec.spec.model import Decoder, Eagle, ModelSpec


@dataclass(frozen=True)
class Shape:
    target: ModelSpec
    head: ModelSpec
    with_blocks: tuple[ModelSpec, ModelSpec]  # another target, and its DFlash draft
    contexts: tuple[int, ...] = (512, 4096, 32768)  # all else is measured after the first
    rows: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64)
    requests: tuple[int, ...] = (1, 8, 64)
    guesses: tuple[int, ...] = (3, 5, 7)
    answer: int = 64  # tokens
    rounds: int = 16  # of a pass that is timed or profiled

    def rows_after(self, context):
        return self.rows if context == self.contexts[0] else (1, 8)


def _with_eagle(hidden, vocabulary, layer, depth):
    decoder = Decoder((layer,) * depth, 1e-5)
    target = ModelSpec("llama", hidden, vocabulary, 131072, decoder=decoder)
    decoder = replace(decoder, layers=(layer,))
    return target, ModelSpec("eagle", hidden, vocabulary, decoder=decoder, eagle=Eagle(hidden))


def _with_dflash(target, depth, block):
    decoder = replace(target.decoder, layers=target.layers[:depth])
    return target, ModelSpec(
        "dflash", target.hidden_size, target.vocab_size, decoder=decoder, block=block
    )


_QWEN_LAYERS = Decoder(
    (Layer(Attention(32, 8, 128, Rope(1e6), qk_norm=True), Mlp(9728)),) * 36, 1e-6
)
_QWEN3_4B = ModelSpec("llama", 2560, 151936, 40960, decoder=_QWEN_LAYERS, tied_embeddings=True)
_SMALL = _with_eagle(256, 2048, Layer(Attention(2, 1, 128), Mlp(256)), 1)

SHAPES = {
    "llama-3-8b": Shape(
        *_with_eagle(4096, 128256, Layer(Attention(32, 8, 128, Rope(500000.0)), Mlp(14336)), 32),
        _with_dflash(_QWEN3_4B, 5, BlockDraft(16, 151669, (2, 10, 18, 26, 34))),
    ),
    "small": Shape(
        *_SMALL,
        _with_dflash(_SMALL[0], 1, BlockDraft(4, 0, (0, 1))),
        contexts=(16, 40),
        rows=(1, 8),
        requests=(1, 3),
        guesses=(3,),
        answer=8,
        rounds=2,
    ),
}
