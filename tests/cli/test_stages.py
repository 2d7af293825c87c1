"""The four stages, typed as users type them."""

import errno
import os
import shlex
import shutil
import signal
import socket
from pathlib import Path

import pytest

from checkpoints import save_mlc
from mlcspec.artifact.library import Manifest
from mlcspec.server.address import listen, reserve
from serving import built, model_flags, serve
from support import VECTORS

TARGET = VECTORS / "target"
QUESTION = {"model": "any", "prompt": "Hello", "max_tokens": 24, "seed": 5}


def next_command(result):
    program, *arguments = shlex.split(result.err.splitlines()[-1])
    assert program == "mlcspec"
    return arguments


def test_each_stage_names_the_next(mlcspec, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    command = ["convert_weight", TARGET / "config.json", "--quantization", "q4f16_1"]
    command += ["-o", "~/my modèls/it's/"]
    for stage in ("gen_config", "compile", "serve"):
        command = next_command(mlcspec(*command))
        assert command[0] == stage
        command += ["--device", "cpu", "--debug-dump", "dump"] if stage == "compile" else []
    assert Path("my modèls/libs/it's.so").is_file() and any(Path("dump").iterdir())
    assert mlcspec(
        "chat", *command[1:], "--prompt", "Hi", "--set", "seed=1;max_tokens=9"
    ).out.strip()


@pytest.mark.parametrize("kind", ["eagle", "medusa"])
@pytest.mark.faults
def test_mlc_llms_commands_for_a_head(mlcspec, monkeypatch, kind):
    folder, library = built(quantization="q4f16_1")
    shutil.copytree(VECTORS / kind, "dist/HEAD")
    shutil.copytree(folder, "dist/target")
    for command in [
        f"convert_weight ./dist/HEAD --quantization q4f16_1 -o dist/HEAD-q4f16"
        f' --model-type "{kind}"',
        f"gen_config ./dist/HEAD --quantization q4f16_1 -o dist/HEAD-q4f16 --model-type {kind}"
        " --conv-template llama-2",
        "compile ./dist/HEAD-q4f16/mlc-chat-config.json --device cpu -o dist/libs/HEAD-q4f16.so",
    ]:
        result = mlcspec(*shlex.split(command))
    assert "dist/HEAD-q4f16,dist/libs/HEAD-q4f16.so" in next_command(result)
    shutil.copy(library, "dist/libs/target.so")

    fixed = ("local", ";spec_draft_length=2")  # the budget may rightly leave a random head unused
    for mode, shape in [("local", ""), ("interactive", ""), ("server", ""), fixed]:
        command = (
            f"dist/target --model-lib dist/libs/target.so --mode {mode} --additional-models"
            f" dist/HEAD-q4f16,dist/libs/HEAD-q4f16.so --speculative-mode {kind}"
            f" --device cpu --overrides max_num_sequence=6{shape}"
        )
        with serve(*shlex.split(command)) as server:
            drafted = server.client.completions.create(**QUESTION)
            plain = server.client.completions.create(**QUESTION, extra_body={"speculative": False})
        assert drafted.choices == plain.choices
    assert drafted.usage.extra["drafted_tokens"] > 0

    head = ["dist/HEAD-q4f16", "--model-lib", "dist/libs/HEAD-q4f16.so", "--device", "cpu"]
    assert "--additional-models dist/HEAD-q4f16" in mlcspec("chat", *head, status=1).err


@pytest.mark.faults
def test_compile_takes_mlc_llms_folder_and_an_architecture(mlcspec):
    save_mlc(Path("head"), VECTORS / "medusa", "medusa", "q0f16")
    mlcspec("compile", "head/", "--device", "cpu", "--arch", "portable", "-o", "head.so")
    manifest = Manifest.read(Path("head.so"))
    assert (manifest.quantization, list(manifest.arch)) == ("q0f16", ["portable"])
    draft = ["--additional-models", "head,head.so", "--prompt", "Hi", "--set", "max_tokens=5"]
    mlcspec("chat", built()[0], "--device", "cpu", *draft)


def test_a_port_in_use_is_found_before_the_model_is_looked_for(mlcspec):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = mlcspec("serve", "./missing", "--port", port, status=1)
    assert result.err.startswith(f"Error: Port {port} is in use.")


def test_a_port_that_another_server_takes_at_the_same_moment(mlcspec, monkeypatch):
    with reserve("127.0.0.1", 0) as rival:
        monkeypatch.setattr("mlcspec.cli.serve.listen", lambda own: rival.listen() or listen(own))
        port = rival.getsockname()[1]
        result = mlcspec("serve", *model_flags(), "--port", port, status=1)
    assert result.err.splitlines()[-1].startswith(f"Error: Port {port} is in use.")


def full_disk():
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    ("mishap", "status", "words"),
    [
        (lambda: signal.raise_signal(signal.SIGINT), 130, ""),
        (lambda: signal.raise_signal(signal.SIGTERM), 143, ""),
        (full_disk, 1, "No space left on device"),
    ],
    ids=["ctrl-c", "sigterm", "full-disk"],
)
def test_a_stage_cut_short_leaves_the_earlier_output(mlcspec, monkeypatch, mishap, status, words):
    def files():
        return {path: path.read_bytes() for path in Path("out").iterdir()}

    mlcspec("convert_weight", TARGET, "-o", "out", "--quantization", "q4f16_1")
    before = files()
    monkeypatch.setattr(os, "replace", lambda *paths: mishap())
    result = mlcspec(
        "convert_weight", TARGET, "-o", "out", "--quantization", "q0f16", status=status
    )
    assert files() == before
    assert words in result.err and "Next" not in result.err
