"""Each of MLC-LLM's flags works, is noted or is refused, as docs/migrating.md says."""

import re
from importlib.metadata import version

import pytest
import typer

from mlcspec.cli import app
from mlcspec.cli.mlc_flags import UNUSED_FLAGS
from serving import DOCS, built

# Each ends at the missing model, unless a flag is refused first.
COMMANDS = {
    "convert_weight": ["./missing", "--quantization", "q4f16_1", "-o", "out"],
    "gen_config": ["./missing", "--quantization", "q4f16_1", "-o", "out"],
    "compile": ["./missing", "-o", "out.so"],
    "serve": ["./missing", "--port", "0", "--device", "cpu"],
}


def documented():
    page = (DOCS / "migrating.md").read_text()
    for command in COMMANDS:
        section = page.split(f"\n## {command}")[1].split("\n## ")[0]
        rows = re.findall(r"^\| (`--.*?) \| (works|noted|refused) ", section, re.M)
        assert rows, f"migrating.md lists no flags for {command}"
        for flags, verdict in rows:
            yield from ((command, flag, verdict) for flag in re.findall("`(.*?)`", flags))


@pytest.mark.parametrize(("command", "flag", "verdict"), list(documented()))
def test_the_table_is_true(mlcspec, command, flag, verdict):
    parameters = typer.main.get_command(app).commands[command].params
    (option,) = (parameter for parameter in parameters if flag in parameter.opts)
    if verdict == "works":
        assert flag not in [unused.flag for unused in UNUSED_FLAGS[command]]
        return
    values = {"--source-format": "huggingface-torch", "--overrides": "max_batch_size=8"}
    given = [flag] if option.is_flag else [flag, values.get(flag, "2")]
    lines = mlcspec(command, *COMMANDS[command], *given, status=1).err.splitlines()
    if verdict == "noted":
        assert "has no effect" in lines[0] and "missing does not exist" in lines[-1]
    else:
        assert len(lines) == 1 and lines[0].startswith(f"Error: {flag} 2 cannot be used: ")


@pytest.mark.parametrize(
    ("command", "flags", "words"),
    [
        *[
            (command, ["--device", device], "not there yet")
            for command in ("compile", "serve")
            for device in ("iphone", "metal", "rocm", "webgpu")
        ],
        ("compile", ["-o", "lib.wasm"], "not there yet"),
        ("compile", ["--overrides", "tensor_parallel_shards=2"], "several GPUs"),
        ("serve", ["--overrides", "tensor_parallel_shards=2"], "several GPUs"),
        ("serve", ["--max-model-len", "2048"], '--overrides "context_window_size='),
        ("serve", ["--ctx-size=2048"], '--overrides "context_window_size='),
        ("serve", ["--gpu-memory-utilization", "0.5"], '--overrides "gpu_memory_utilization='),
        ("serve", ["-md", "draft"], "--additional-models"),
        ("serve", ["--max-tokens", "9"], "max_tokens in each request"),
        ("serve", ["--allow-origins", "[nope"], "not JSON"),
        ("serve", ["--api-key", ""], "empty"),
        ("serve", ["--api-key", " "], "empty"),
        ("serve", ["--model-lib", "~dist/a.so"], "~dist, which is nobody's home"),
        ("convert_weight", ["-o", "~dist/a"], "~dist, which is nobody's home"),
        ("convert_weight", ["--source", "~dist/a"], "one folder"),
        ("compile", ["--device", "CPU"], "must be auto, cpu,"),
        ("convert_weight", ["--source", "elsewhere"], "one folder"),
        ("convert_weight", ["--source", "./missing"], "missing does not exist"),
        ("gen_config", ["--tensor-parallel-shards", "1"], "missing does not exist"),
    ],
)
def test_a_mistake_gets_a_sentence(mlcspec, command, flags, words):
    last = mlcspec(command, *COMMANDS[command], *flags, status=1).err.splitlines()[-1]
    assert last.startswith("Error: ") and words in last


def test_additional_models_are_separated_by_spaces(mlcspec, monkeypatch):
    def record(self):
        raise typer.Exit(0 if self.additional_models == (("a b", "a.so"),) else 1)

    monkeypatch.setattr("mlcspec.cli.model_flags.ModelFlags.open", record)
    mlcspec("chat", "m", "--additional-models", "a b,a.so", "--device", "cpu")
    mlcspec("chat", "--additional-models=a b,a.so", "m")
    assert "one draft, not 2" in mlcspec("chat", "m", "--additional-models", "a", "b", status=1).err
    assert "give a draft" in mlcspec("chat", "m", "--additional-models", status=2).err


def test_flags_reach_the_engine(mlcspec):
    (folder, library), draft = built(), built(quantization="q4f16_1")
    result = mlcspec(
        *("chat", folder, "--model-lib", library, "--device", "cpu"),
        *("--additional-models", ",".join(draft), "--speculative-mode", "small_draft"),
        *("--overrides", "max_batch_size=1;spec_draft_length=1;max_total_seq_length=64"),
        *("--set", "temperature=0;max_tokens=20"),
        stdin="Hi\n/stats\n" + "x" * 100,
        status=1,
    )
    assert re.search(r"drafts: [1-9]\d* of", result.out)
    assert "64" in result.err.splitlines()[-1]


def test_version(mlcspec):
    assert mlcspec("--version").out == f"mlcspec {version('mlcspec')}\n"
