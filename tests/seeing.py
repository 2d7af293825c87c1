"""Engines on the tiny models that see, and prompts that have pictures."""

from drafting import SEEDED, bits

from mlcspec import Engine
from mlcspec.engine.types import Output
from mlcspec.vision.picture import Picture
from support import TOWERS

WIDE, TALL = (Picture.read((TOWERS / name).read_bytes()) for name in ("wide.png", "tall.png"))
TWIN = Picture.of(WIDE.image.rotate(180))  # it has the same tokens
BOTH = ("Look: ", WIDE, " and then at ", TALL, " What do they show?")
PROMPTS = [BOTH, ("Look: ", TWIN, *BOTH[2:]), ("No picture",), (*BOTH[:2], " What is it?")]


def start(model, device="cpu", quantization="q0f32", **options):
    options = {"speculative_mode": "disable", "calibration": "none"} | options
    return Engine(TOWERS / model, device, quantization=quantization, **options)


def tokens_of(engine, parts):
    tokens = engine.core.picture_tokens()
    before, after = tokens.written.split(tokens.placeholder)
    texts = (p if isinstance(p, str) else before + tokens.text_of(p) + after for p in parts)
    return engine.tokenize("".join(texts))


def run(engine, prompts, sampling=None, **options):
    """All in one batch."""
    core, outputs, requests = engine.core, [Output() for _ in prompts], []
    sampling = sampling or core.sampling(max_tokens=10, return_logits=True, **SEEDED)
    errors = []
    for parts, output in zip(prompts, outputs, strict=True):

        def deliver(piece, output=output):
            errors.append(piece) if isinstance(piece, Exception) else output.extend(piece)

        pictures = [part for part in parts if isinstance(part, Picture)]
        tokens = tokens_of(engine, parts)
        requests.append(core.request(tokens, sampling, deliver, pictures=pictures, **options))
    core.submit(*requests)
    while not core.worker.call(lambda loop: loop.scheduler.idle):
        pass
    if errors:
        raise errors[0]
    return outputs


def alone(engine, prompts=PROMPTS):
    """With nothing else running, and nothing cached."""
    return [engine.core.reset() or bits(*run(engine, [prompt])) for prompt in prompts]


def row_token(engine):
    return engine.core.tokenizer.added[engine.core.config.vision.row_token]
