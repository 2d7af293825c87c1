"""llama.cpp on the same shape: a Q4_K_M file of random weights, timed by its own benchmarks.

They feed random tokens and sample none, so llama.cpp's figures leave sampling out.
"""

import json
import os
import re
import subprocess
import sys
from functools import cache
from pathlib import Path

import gguf
import numpy as np

Q4_K, Q6_K = gguf.GGMLQuantizationType.Q4_K, gguf.GGMLQuantizationType.Q6_K


def write_gguf(spec, path):
    """With the tensor types that llama.cpp's quantizer gives such a model, and no tokenizer."""
    attention, inner = spec.layers[0].mixer, spec.layers[0].feed.size
    hidden, depth = spec.hidden_size, len(spec.layers)
    queries, keys = attention.heads * attention.head_dim, attention.kv_heads * attention.head_dim
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(depth)
    writer.add_context_length(spec.context_size)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(inner)
    writer.add_head_count(attention.heads)
    writer.add_head_count_kv(attention.kv_heads)
    writer.add_rope_freq_base(attention.rope.theta)
    writer.add_layer_norm_rms_eps(spec.decoder.norm_eps)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_vocab_size(spec.vocab_size)
    writer.add_tokenizer_model("none")

    matrices = {"token_embd": (spec.vocab_size, hidden, Q4_K)}
    matrices["output"], norms = (spec.vocab_size, hidden, Q6_K), ["output_norm"]
    for layer in range(depth):
        finer = not depth // 8 <= layer < 7 * depth // 8 or (layer - depth // 8) % 3 == 2
        matrices |= {
            f"blk.{layer}.attn_q": (queries, hidden, Q4_K),
            f"blk.{layer}.attn_k": (keys, hidden, Q4_K),
            f"blk.{layer}.attn_v": (keys, hidden, Q6_K if finer else Q4_K),
            f"blk.{layer}.attn_output": (hidden, queries, Q4_K),
            f"blk.{layer}.ffn_gate": (inner, hidden, Q4_K),
            f"blk.{layer}.ffn_up": (inner, hidden, Q4_K),
            f"blk.{layer}.ffn_down": (hidden, inner, Q6_K if finer else Q4_K),
        }
        norms += [f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"]
    for name in norms:
        writer.add_tensor(f"{name}.weight", np.ones(hidden, np.float32))
    for name, (rows, columns, kind) in matrices.items():
        writer.add_tensor(f"{name}.weight", random_blocks(rows, columns, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@cache
def random_blocks(rows, columns, kind):
    """Random codes and sub-scales, under scales that keep activations near 1."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    shape, generator = (rows, columns // weights, size // 2), np.random.default_rng(0)
    blocks = generator.integers(0, 1 << 16, shape, np.uint16).view(np.float16)
    if kind == Q4_K:  # a scale, and one for the minimums that centres the weights
        blocks[..., :2] = np.array([1, 7.5]) * columns**-0.5 / 260
    else:
        blocks[..., -1] = columns**-0.5 / 1370
    return blocks.view(np.uint8).reshape(rows, -1)


def measure(results, shape, sections, model, programs, wait_for_turn):
    peer, first = LlamaCpp(programs, model), shape.contexts[0]
    wait_for_turn()
    if {"prefill", "decode"} & {*sections}:
        with results.attempting("prefill and decoding"):
            # The first context is run twice more, to warm up.
            for line in peer.sequences([first, first, *shape.contexts], [1], shape.answer)[2:]:
                results.prefill(line["pp"], line["speed_pp"])
                results.decode(line["pp"], line["speed_tg"])
    if "requests" in sections:
        with results.attempting("requests"):
            for line in peer.sequences([first], [1, *shape.requests], shape.answer)[1:]:
                results.requests(line["pl"], line["speed_tg"])
    for context in shape.contexts if "rows" in sections else ():
        with results.attempting("rows"):
            results.passes(context, peer.pass_seconds(context, shape.rows_after(context)))
    results.note("device", f"{peer.device}, with Q4_K_M and flash attention, sampling no tokens")


class LlamaCpp:
    def __init__(self, programs, model):
        self.programs, self.model, self.device = programs, model, "no card"

    def sequences(self, contexts, counts, tokens):
        """Prefill and decoding, for each context and count of sequences."""
        slots = max(counts) * (max(contexts) + tokens)
        sizes = {"-npp": contexts, "-npl": counts, "-ntg": [tokens], "-c": [slots]}
        return self._run("llama-batched-bench", sizes, "-fa", "on", "--output-format", "jsonl")

    def pass_seconds(self, context, counts):
        """By the count of rows, of which only the last gets logits."""
        sizes = {"-d": [context], "-p": counts, "-n": [0], "-r": [3]}
        lines = self._run("llama-bench", sizes, "-fa", "1", "-o", "jsonl")
        return {line["n_prompt"]: min(line["samples_ns"]) / 1e9 for line in lines}

    def _run(self, program, sizes, *flags):
        command = [self.programs / program, "-m", self.model, "-ngl", "999", *flags]
        for flag, values in sizes.items():
            command += [flag, ",".join(map(str, values))]
        # cuBLAS and CUDA's runtime are the toolkit's, or else PyTorch's.
        toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "lib64")
        folders = [self.programs.with_name("lib"), os.environ.get("LD_LIBRARY_PATH"), toolkit]
        folders += [Path(entry, "nvidia", "cu13", "lib") for entry in sys.path]
        environment = os.environ | {"LD_LIBRARY_PATH": ":".join(map(str, filter(None, folders)))}
        done = subprocess.run(command, env=environment, capture_output=True, errors="replace")
        if card := re.search(r"Device 0: (.*?),", done.stderr):
            self.device = card[1]
        lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
        if done.returncode or not lines:
            print(done.stderr[-1500:])
            raise RuntimeError(f"{program} ended with status {done.returncode}.")
        return lines
