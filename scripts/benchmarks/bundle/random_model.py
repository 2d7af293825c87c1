"""A converted folder with seeded random weights, written in seconds."""

import os
from concurrent.futures import ThreadPoolExecutor

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from mlcspec.artifact.config import CONFIG_NAME, ChatConfig
from mlcspec.artifact.quant_config import QuantConfig
from mlcspec.artifact.weights import WEIGHTS_NAME, Header
from mlcspec.stages.quantization.seeded import Q4, random_weights
from mlcspec.text.tokenizer.files import TOKENIZER_NAME

SAMPLING = {"temperature": 0.6, "top_p": 0.9}  # Llama 3's defaults
LOGIT_DEVIATION = 3  # as in a real model, top-p then keeps tens of tokens


def write_model(spec, folder):
    folder.mkdir(parents=True)
    tensors = random_weights(spec)
    if "final_norm" in tensors:
        tensors["final_norm"] = tensors["final_norm"] * LOGIT_DEVIATION
    header = Header(spec, QuantConfig(Q4), folder.name, None, None)
    start, offsets, _ = header.encode()
    with (folder / WEIGHTS_NAME).open("wb", buffering=0) as file, ThreadPoolExecutor() as pool:
        file.write(start)
        list(pool.map(lambda name: os.pwrite(file.fileno(), tensors[name], offsets[name]), offsets))
    header.seal(folder / WEIGHTS_NAME)

    fields = {"spec": spec, "quantization": Q4.name, "source_name": folder.name}
    if not spec.is_head:
        _tokenizer(spec.vocab_size).save(str(folder / TOKENIZER_NAME), pretty=False)
        fields |= SAMPLING | {"context_window_size": spec.context_size, "conv_template": "LM"}
        fields |= {"tokenizer_files": [TOKENIZER_NAME]}
    (folder / CONFIG_NAME).write_bytes(ChatConfig(**fields).to_json())


def _tokenizer(size):
    """Bytes, then made-up words. The engine never samples an id that has no text."""
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += [f"Ġw{index}" for index in range(len(tokens), size)]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer
