"""Files that a released mlcspec wrote. A failure here means that users' files no longer open."""

import json
import os
import platform
import struct
import zlib

import numpy as np
import pytest
from drafting import TREE, WAYS, loop_of
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

from checkpoints import load
from mlcspec import Engine, artifact
from mlcspec.artifact.config import CONFIG_NAME, VERSION_FIELD, ChatConfig
from mlcspec.artifact.library import Manifest
from mlcspec.artifact.weights import WEIGHTS_NAME, Weights
from mlcspec.compiler.build import compile_model
from mlcspec.errors import MlcspecError
from serving import serve
from support import VECTORS, edit_library

STORED = VECTORS.parent / "formats" / "1"
VERSIONS = [STORED, STORED.with_name("2")]
HELLO = {"model": "any", "messages": [{"role": "user", "content": "Hello"}]}
# From 0.1.0, for each sample's tensors. The first sample is older than its choice of scales.
GREEDY_BYTES = {"1": b"\x88\xa0\xa8\xb2 \x88:f", "2": b"\x88:\xa8\x82 \x88\x0f\xa3"}
GREEDY_LOGPROBS = {
    "1": [-2.390, -2.459, -1.763, -2.668, -2.268, -2.709, -2.649, -2.510],
    "2": [-2.178, -2.472, -2.845, -3.216, -2.601, -2.768, -2.050, -2.368],
}
LOGITS = {
    "2/q4": [-0.936, 1.957, 3.283, -2.063, 2.756, 0.342],
    "3/native": [-0.177, -0.450, -0.043, -1.779, -0.093, 0.145],
}


def can_load_the_libraries():
    """They were linked for x86-64, against the C++ library that came with glibc 2.35."""
    name, version = platform.libc_ver()
    recent = name == "glibc" and [int(n) for n in version.split(".")[:2]] >= [2, 35]
    return recent and platform.machine() == "x86_64"


@pytest.mark.parametrize("version", VERSIONS, ids=lambda folder: folder.name)
@pytest.mark.parametrize("name", ["target", "eagle3"])
def test_stored_files_describe_the_model_that_they_were_made_from(name, version):
    """Otherwise, running one stage again would no longer fit the other two's files."""
    folder, library = version / name, version / f"{name}.so"
    stored = Weights.open(folder), ChatConfig.open(folder), Manifest.read(library)
    assert [part.spec for part in stored] == [load(VECTORS / name).spec] * 3


def test_version_1s_workspace_is_estimated_from_above():
    estimated, recorded = (Manifest.read(folder / "target.so").workspace for folder in VERSIONS)
    assert sum(estimated.values()) >= sum(recorded.values()) > 0


def test_a_setting_that_is_not_known_is_refused(tmp_path):
    old, new, library = b'"qk_norm"', b'"experts"', tmp_path / "model.so"
    edit_library(VERSIONS[-1] / "target.so", old, new, library)
    with pytest.raises(MlcspecError, match="sets experts, which this mlcspec does not know"):
        Manifest.read(library)


@pytest.mark.skipif(not can_load_the_libraries(), reason="needs x86-64 and glibc 2.35")
@pytest.mark.parametrize(("one", "other"), [("1", "1"), ("2", "2"), ("1", "2")])
def test_stored_files_are_served_as_they_are(tmp_path, one, other):
    """Of any version, in any mixture."""
    flags = [f"{one}/target", "--model-lib", f"{other}/target.so"]
    flags += ["--additional-models", f"{other}/eagle3,{one}/eagle3.so"]
    flags += ["--overrides", "spec_draft_length=3;spec_tree_width=2;threads=2"]
    environment = os.environ | {"MLCSPEC_HOME": str(tmp_path)}
    with serve(*flags, cwd=STORED.parent, env=environment) as server:
        chat = server.client.chat.completions.create
        greedy = chat(**HELLO, temperature=0, max_tokens=8, logprobs=True)
        drafted, plain = (
            chat(**HELLO, seed=1, max_tokens=99, extra_body={"ignore_eos": True, "speculative": on})
            for on in (True, False)
        )
    entries = greedy.choices[0].logprobs.content
    assert greedy.usage.prompt_tokens == len("user: Helloassistant: ") + 2
    assert b"".join(bytes(entry.bytes) for entry in entries) == GREEDY_BYTES[one]
    assert [entry.logprob for entry in entries] == pytest.approx(GREEDY_LOGPROBS[one], abs=0.01)
    assert drafted.choices == plain.choices and drafted.usage.extra["accepted_tokens"] > 0
    assert os.listdir(tmp_path) == ["findings"], "something was converted or compiled again"


@pytest.mark.skipif(not can_load_the_libraries(), reason="needs x86-64 and glibc 2.35")
@pytest.mark.parametrize("version", VERSIONS, ids=["1", "2"])
def test_a_library_that_cannot_sample_leaves_every_way_to_the_host(version):
    def answers(**more):
        ways = (way | {"logprobs": 2, "prompt_logprobs": True} | more for way in WAYS.values())
        return [engine.generate("Hello", max_tokens=12, **way) for way in ways]

    draft = [(version / "eagle3", version / "eagle3.so")]
    files = {"model_lib": version / "target.so", "additional_models": draft}
    with Engine(version / "target", "cpu", **files, overrides=TREE) as engine:
        assert not loop_of(engine).target.library.samples
        drafted, on_host = answers(), answers(speculative=False, logits_processor=lambda _, x: x)
    assert any(output.usage.accepted_tokens for output in drafted)
    for one, other in zip(drafted, on_host, strict=True):
        assert (one.logprobs, one.prompt_logprobs) == (other.logprobs, other.prompt_logprobs)
        assert [entry.token_id for entry in one.logprobs] == one.token_ids
        assert len(one.prompt_logprobs) == one.usage.prompt_tokens - 1


@pytest.mark.skipif(not can_load_the_libraries(), reason="needs x86-64 and glibc 2.35")
@pytest.mark.parametrize("sample", LOGITS)
def test_weights_of_mixed_formats_keep_their_meaning(sample):
    logits = last_logits(sample, STORED.parent / f"{sample}.so")
    assert logits[0, :6] == pytest.approx(LOGITS[sample], abs=0.01)


@pytest.mark.faults
@pytest.mark.skipif(not can_load_the_libraries(), reason="needs x86-64 and glibc 2.35")
@pytest.mark.parametrize("sample", LOGITS)
def test_a_new_library_reads_them_as_the_stored_one_does(tmp_path, sample):
    """Sums in another order now and then round an int8 activation the other way."""
    weights, new = Weights.open(STORED.parent / sample), tmp_path / "model.so"
    compile_model(weights.spec, weights.quant_config, "cpu", new, arch=["portable"])
    errors = abs(last_logits(sample, new) - last_logits(sample, STORED.parent / f"{sample}.so"))
    assert np.median(errors.max(axis=1)) < 1e-4 and errors.max() < 0.1


def last_logits(sample, library):
    with Engine(STORED.parent / sample, "cpu", model_lib=library) as engine:
        return np.array([engine.eval([*range(first, first + 5)]) for first in range(5, 14)])


@pytest.mark.parametrize("setting", [b'"qk_norm', b'"logit_cap'])
@pytest.mark.parametrize(("name", "read"), [(WEIGHTS_NAME, Weights), (CONFIG_NAME, ChatConfig)])
def test_weights_and_configs_refuse_a_setting_that_is_not_known(tmp_path, name, read, setting):
    unknown = b'"experts'.ljust(len(setting), b"s")
    (tmp_path / name).write_bytes((STORED / "target" / name).read_bytes().replace(setting, unknown))
    with pytest.raises(MlcspecError, match=r"experts+, which this mlcspec does not know"):
        read.open(tmp_path)


@pytest.mark.parametrize(
    ("old", "new", "use"),
    [("q6_k", "mxf4", "uses the quantization mxf4"), ("silu", "relu", "sets activation to 'relu'")],
)
def test_what_a_later_release_adds_to_version_3_is_refused_as_newer(tmp_path, old, new, use):
    sample, refusal = STORED.with_name("3") / "native", f"{use}, which .* not know. Upgrade"
    edit_library(sample.with_suffix(".so"), old.encode(), new.encode(), tmp_path / "model.so")
    (tmp_path / CONFIG_NAME).write_text((sample / CONFIG_NAME).read_text().replace(old, new))
    with safe_open(sample / WEIGHTS_NAME, "numpy") as file:
        metadata = {key: value.replace(old, new) for key, value in file.metadata().items()}
    del metadata["checksums"]
    checksum = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    metadata["checksums"] = json.dumps({"__metadata__": f"{checksum:08x}"})
    save_file(load_file(sample / WEIGHTS_NAME), tmp_path / WEIGHTS_NAME, metadata)
    for read, name in ((Manifest.read, "model.so"), (ChatConfig.open, ""), (Weights.open, "")):
        with pytest.raises(MlcspecError, match=refusal):
            read(tmp_path / name)


def later_config(path, version):
    fields = json.loads((VERSIONS[-1] / "target" / CONFIG_NAME).read_text())
    fields["spec"]["wormholes"] = 3
    path.write_text(json.dumps(fields | {VERSION_FIELD: version, "warp_drive": {"factor": 9}}))


def later_weights(path, version):
    with safe_open(source := VERSIONS[-1] / "target" / WEIGHTS_NAME, "numpy") as file:
        metadata, tensors = file.metadata(), load_file(source)
    spec = json.dumps(json.loads(metadata["spec"]) | {"wormholes": 3})
    later = {"format_version": str(version), "spec": spec, "warp_drive": "9"}
    save_file(tensors | {"wormholes": np.zeros(32, np.float32)}, path, metadata | later)


def later_library(path, version):
    data = (VERSIONS[-1] / "target.so").read_bytes()
    length, _, mark = struct.unpack("<II8s", data[-16:])
    code, manifest = data[: -20 - length], json.loads(data[-20 - length : -20])
    manifest["spec"]["wormholes"] = 3
    text = json.dumps(manifest | {"warp_drive": 9}).encode()
    trailer = struct.pack("<III8s", zlib.crc32(code + text), len(text), version, mark)
    path.write_bytes(code + text + trailer)


@pytest.mark.parametrize(
    ("name", "module", "write", "read"),
    [
        (CONFIG_NAME, artifact.config, later_config, ChatConfig.open),
        (WEIGHTS_NAME, artifact.weights, later_weights, lambda path: Weights.open(path.parent)),
        ("model.so", artifact.library, later_library, Manifest.read),
    ],
    ids=["config", "weights", "library"],
)
def test_a_later_releases_file_is_refused_for_its_version(tmp_path, name, module, write, read):
    """Not as damaged, nor for one of the fields that it has gained."""
    path, newest = tmp_path / name, module.FORMAT_VERSION
    write(path, newest + 1)
    refusal = f"newer mlcspec: it has format version {newest + 1}, .* up to {newest}. Upgrade"
    with pytest.raises(MlcspecError, match=refusal):
        read(path)
