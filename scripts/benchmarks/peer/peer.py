"""llama.cpp, in a process and an environment of its own."""

import json
import os
import subprocess
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import NamedTemporaryFile

import numpy as np
from llama_cpp_tools import HERE, python

from mlcspec import loaders
from mlcspec.artifact.layout import QUANTIZATIONS
from mlcspec.host.cpu import default_threads
from mlcspec.host.files import cache_dir, replacing
from mlcspec.loaders.files.source import Source
from mlcspec.stages.calibration.observer import Observer
from mlcspec.stages.calibration.texts import AUTO

SETTLE_SECONDS = 0.25  # lets the other engine's threads go idle
PUBLISHED_NAMES = {
    "qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attention_out": ("self_attn.o_proj",),
    "gate_up": ("mlp.gate_proj", "mlp.up_proj"),
    "down": ("mlp.down_proj",),
}


def kept(model: str, suffix: str) -> Path:
    return cache_dir() / "llama.cpp" / (model.replace("/", "--") + suffix)


class Peer:
    def __init__(self, file: Path, threads: int | None = None, context: int = 4096) -> None:
        self.file = file
        self._process = subprocess.Popen(
            [python(), HERE / "llama_cpp_worker.py", file],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ
            | {"THREADS": str(threads or default_threads()), "CONTEXT": str(context)},
            text=True,
        )

    @classmethod
    def of_model(cls, model: str, importance: Path | None = None) -> "Peer":
        """Pure Q4_0 or, with an importance matrix, Q4_K_M."""
        mark = f".{zlib.crc32(importance.read_bytes()):08x}" if importance else ""
        if not (file := kept(model, f"{mark}.gguf")).exists():
            with replacing(file) as partial:
                command = [python(), HERE / "to_gguf.py", model, partial, importance]
                subprocess.run([word for word in command if word], check=True)
        return cls(file)

    def close(self) -> None:
        self._process.communicate()

    def ask(self, **job: object) -> dict[str, float]:
        print(json.dumps(job), file=self._process.stdin, flush=True)
        if not (line := self._process.stdout.readline()):
            raise SystemExit(f"llama.cpp failed on {self.file}.")
        answer = json.loads(line)
        time.sleep(SETTLE_SECONDS)
        return answer

    def eval(self, tokens: list[int], logits_all: bool) -> np.ndarray:
        with NamedTemporaryFile(suffix=".npy") as file:
            self.ask(logits=tokens, into=file.name)
            return np.load(file.name)


def our_importance(model: str) -> Path:
    """An importance matrix from the text that mlcspec calibrates on."""
    if (path := kept(model, ".importance.npz")).exists():
        return path
    checkpoint, squares = loaders.load(source := Source.find(model)), {}
    texts = AUTO.texts(source, checkpoint.spec, QUANTIZATIONS["q4"])
    observer = Observer(checkpoint, texts, ThreadPoolExecutor(default_threads()))
    for index in range(len(checkpoint.spec.layers)):
        for batch in observer.inputs(index):
            for kind, names in PUBLISHED_NAMES.items():
                total = np.square(batch[f"layers.{index}.{kind}"]).sum(axis=0)
                for name in (f"model.layers.{index}.{name}" for name in names):
                    squares[name] = squares.get(name, 0) + total / sum(map(len, texts))
    with replacing(path) as partial, partial.open("wb") as file:
        np.savez(file, **squares)
    return path
