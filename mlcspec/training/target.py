"""The model that a head is trained for, as it will be served: quantized weights and all."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from mlcspec import loaders
from mlcspec.artifact.config import holds_our_config
from mlcspec.engine.devices.choice import best_device
from mlcspec.engine.setup.pairing import resolve_mode
from mlcspec.errors import MlcspecError
from mlcspec.loaders.files.source import Source
from mlcspec.loaders.lora.adapted import find_model
from mlcspec.runtime.device import Device
from mlcspec.spec.model import usual_feature_layers
from mlcspec.stages.prepare import Artifact, prepare
from mlcspec.text.prompts.chat_tokenizer import ChatTokenizer
from mlcspec.text.tokenizer.files import TOKENIZER_NAME, TokenizerFiles
from mlcspec.text.tokenizer.rewritten import as_rewritten
from mlcspec.training.identity import settings_text

LONGEST_CONVERSATION = 2048


def is_plain_checkpoint(source: Source) -> bool:
    return not (holds_our_config(source) or loaders.mlc_quantization(source))


@dataclass(frozen=True)
class Target:
    source: Source
    artifact: Artifact
    tokenizer: ChatTokenizer
    device: Device

    @classmethod
    def open(
        cls, model: str, device_name: str, quantization: str | None, conv_template: str | None
    ) -> "Target":
        device = best_device(device_name)
        artifact = prepare(
            model, None, device.kind, quantization, conv_template, arch=device.compile_for
        )
        resolve_mode(artifact, None, "disable")  # refuses a head
        if artifact.config.spec.encoder:
            raise MlcspecError(f"{artifact.name} writes no text, so it has no use for a draft.")
        tokenizer = ChatTokenizer.open(artifact.folder, artifact.config, conv_template)
        return cls(find_model(model), artifact, tokenizer, device)

    @property
    def context(self) -> int:
        window = self.artifact.config.context_window_size
        return min(window or LONGEST_CONVERSATION, LONGEST_CONVERSATION)

    @property
    def layers(self) -> int:
        return len(self.artifact.config.spec.layers)

    @property
    def inner_layers(self) -> tuple[int, ...]:
        """EAGLE-3's choice, where the model is deep enough for it to be three different layers."""
        count = self.layers
        return usual_feature_layers(count) if count >= 7 else (0, count // 2, count)

    @property
    def published_name(self) -> str:
        """A hub id, or a path that holds from anywhere."""
        source = self.source
        return str(source.place if source.revision or source.gguf_parts else source.folder)

    def digests(self) -> Iterator[str]:
        """Its own and, for a converted folder, that from before its tokenizer was mended."""
        yield self.digest()
        files = TokenizerFiles.read(self.source) if holds_our_config(self.source) else None
        if files and (rewritten := as_rewritten(files, self.artifact.config.spec.family)):
            yield self.digest(rewritten.to_str().encode())

    def digest(self, tokenizer_json: bytes | None = None) -> str:
        """Of its contents, so that a run outlives a copy, or a hub commit that edits the README."""
        config, tensors = self.artifact.config, self.artifact.weights.tensors
        digest = hashlib.sha256(settings_text(config).encode())
        for name in sorted(config.tokenizer_files):
            # As published, since each release may rewrite them in its own way.
            path = self.source.file(name) or self.artifact.folder / name
            digest.update((name == TOKENIZER_NAME and tokenizer_json) or path.read_bytes())
        for name in sorted(tensors):
            digest.update(tensors[name].data)
        return digest.hexdigest()

    def matrix(self, name: str) -> NDArray[np.float32]:
        """ "embedding" or "output", as [vocabulary, hidden]."""
        weights = self.artifact.weights
        name = name if name in weights.tensors else "embedding"
        return weights.matrix(name)[: weights.spec.vocab_size, : weights.spec.hidden_size]

    def original_embedding(self) -> NDArray[np.float32] | None:
        """None where only a quantized copy is at hand."""
        if not is_plain_checkpoint(self.source):
            return None
        return loaders.load(self.source).tensors["embedding"].floats()
