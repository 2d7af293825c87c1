"""A calibration that is stopped goes on at its layer, and gives the same bytes."""

import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
from drafting import with_tokenizer

from checkpoints import FAMILIES, load, refusal
from mlcspec.artifact.weights import WEIGHTS_NAME
from mlcspec.errors import MlcspecError
from mlcspec.host.files import cache_dir, short_digest
from mlcspec.stages.cache.inventory import inventory
from mlcspec.stages.calibration import progress
from mlcspec.stages.calibration.observer import Observer
from mlcspec.stages.calibration.texts import Calibration
from mlcspec.stages.calibration.unfinished import FOLDER_NAME, listed_folders
from mlcspec.stages.convert_weight import convert_weight
from mlcspec.stages.prepare import convert
from serving import PATIENCE_S
from support import VECTORS

TEXT = "Ferries leave the northern pier hourly, unless the fog is thick. Buy tickets aboard. " * 4


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Converts into `out`, or does `how`. It lists the layers that were calibrated."""
    inputs = Observer.inputs

    def converting(source, stop=None, error=KeyboardInterrupt, text=TEXT, to="q4", how=None):
        layers = []

        def watched(observer, index):
            for batch in inputs(observer, index):
                if index == stop:
                    raise error
                yield batch
            layers.append(index)

        monkeypatch.setattr(Observer, "inputs", watched)
        try:
            if how:
                how()
            else:
                convert_weight(source, to, tmp_path / "out", calibration=Calibration(text=text))
        except KeyboardInterrupt:
            assert stop is not None
        return layers

    return converting


@pytest.fixture
def granite(tmp_path):
    (tmp_path / "granite").mkdir()
    return with_tokenizer(FAMILIES / "granite", tmp_path / "granite")


def written(tmp_path):
    assert {*os.listdir(tmp_path / "out")} - {"tower.safetensors"} == {WEIGHTS_NAME}
    assert tmp_path / "out" / FOLDER_NAME not in listed_folders()
    return (tmp_path / "out" / WEIGHTS_NAME).read_bytes()


def test_it_resumes_each_time(run, tmp_path, caplog):
    caplog.set_level("INFO", "mlcspec")
    run(target := VECTORS / "target")
    whole = written(tmp_path)
    assert [run(target, stop) for stop in (2, 2, 7)] == [[0, 1], [], [2, 3, 4, 5, 6]]
    assert (tmp_path / "out" / WEIGHTS_NAME).read_bytes() == whole  # the earlier one still serves
    assert run(target) == [7] and written(tmp_path) == whole
    assert "Resuming the calibration after layer 7 of 8" in caplog.text


@pytest.mark.families
@pytest.mark.parametrize("family", ["gemma4", "qwen3_5_moe"])
def test_shared_caches_and_recurrent_layers_resume(run, tmp_path, tmp_path_factory, family):
    source = with_tokenizer(FAMILIES / family, tmp_path_factory.mktemp(family))
    layers, whole = run(source), written(tmp_path)
    assert [run(source, stop + 1) for stop in layers] == [[layer] for layer in layers]
    assert written(tmp_path) == whole


def flip_the_middle(path):
    data = bytearray(path.read_bytes())
    middle = slice(len(data) // 4, len(data) * 3 // 4)
    data[middle] = bytes(byte ^ 1 for byte in data[middle])
    path.write_bytes(data)


@pytest.mark.parametrize("change", ["source", "text", "option", "weights", "states", "cut"])
def test_any_change_or_damage_starts_afresh(run, granite, tmp_path, change):
    options = {"text": {"text": TEXT + "!"}, "option": {"to": "q5"}}.get(change, {})
    run(granite, **options)
    whole, kept = written(tmp_path), tmp_path / "out" / FOLDER_NAME
    assert run(granite, stop=1) == [0] and kept in listed_folders()
    if change == "source":
        os.utime(granite / "model.safetensors", (1, 1))
    elif change == "cut":
        os.truncate(kept / WEIGHTS_NAME, 1000)
    elif not options:
        flip_the_middle(next(kept.glob(f"{change}.*")))
    assert run(granite, **options) == [0, 1] and written(tmp_path) == whole


def test_nothing_is_left_that_cannot_be_resumed(run, granite, tmp_path):
    run(granite, stop=0)
    assert refusal(run, granite, 1, MlcspecError("not finite")) == "not finite"
    assert not os.listdir(tmp_path / "out")
    run(granite, stop=1)
    run(granite, text=None, to="q8f16_1")
    assert written(tmp_path)


def test_the_cache_resumes_and_keeps_one_unfinished_version(run, granite, tmp_path):
    (text := tmp_path / "text").write_text(TEXT)
    made = []

    def serve():
        made.append(convert(granite, None, calibration=text).folder)

    assert run(granite, stop=1, how=serve) == [0]
    os.utime(granite / "model.safetensors", (1, 1))
    assert run(granite, stop=1, how=serve) == [0]
    (entry,) = (cache_dir() / "models").glob(f"*-{short_digest(granite)}")
    assert len(os.listdir(entry)) == 1
    assert run(granite, how=serve) == [1] and not (made[0] / FOLDER_NAME).exists()
    run(granite)
    assert (made[0] / WEIGHTS_NAME).read_bytes() == written(tmp_path)


@pytest.mark.faults
def test_a_killed_process_resumes_and_logs_without_a_terminal(run, granite, tmp_path):
    run(granite)
    whole, text = written(tmp_path), tmp_path / "text"
    text.write_text(TEXT)
    program = (
        "import os, sys; from mlcspec.cli import main\n"
        "def kill(event, paths, saved=[]):\n"
        "    if event == 'os.rename' and str(paths[1]).endswith('states.npz'):\n"
        "        os.kill(os.getpid(), 9) if saved else saved.append(1)\n"
        "sys.addaudithook(kill); main()"
    )
    arguments = ["convert_weight", granite, "--calibration", text, "-o", tmp_path / "out"]
    command = [sys.executable, "-c", program, *arguments]
    killed = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE_S)
    assert killed.returncode == -signal.SIGKILL and "Calibrated layer 1 of 2" in killed.stderr
    assert run(granite) == [1] and written(tmp_path) == whole


def test_the_estimate_follows_the_pace(monkeypatch, caplog):
    caplog.set_level("INFO", "mlcspec")
    now, spec = [0], load(VECTORS / "target").spec
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now[0]))
    for index in progress.tracked_layers(spec, 1000, 2, 0):
        now[0] += 60 if index else 600  # the first waits for the compiler
    assert "will take seconds" in caplog.messages[0]
    assert caplog.messages[4] == "Calibrated layer 4 of 8: about 4 minutes left."
    assert caplog.messages[-1] == "Calibrated layer 8 of 8."


def test_what_is_kept_is_listed_and_pruned(run, granite, tmp_path):
    def kept():
        return [item for item in inventory() if str(tmp_path) in item.name]

    (text := tmp_path / "text").write_text(TEXT)
    run(granite, stop=1, how=lambda: convert(granite, None, calibration=text))
    run(granite, stop=1)
    assert [item.name for item in kept()] == [str(granite), str(tmp_path / "out")]
    for item in kept():
        assert item.obsolete.endswith("up to layer 1") and item.size > 10_000
        assert item.is_named(item.name) and item.is_unused(30) and item.remove()
    assert not kept() and not os.listdir(tmp_path / "out")
