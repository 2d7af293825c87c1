"""The check at start-up, on a CPU that is given made-up fast paths and faults."""

import re
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest
from drafting import CHAIN, PROMPTS, SEEDED, loop_of, tiny
from spoiling import round_otherwise, spoil

from mlcspec import Engine
from mlcspec.artifact.library import GRAPHS
from mlcspec.cli import main
from mlcspec.compiler.cpu.main_loop import BLOCKED_FROM, HELD_ROWS, PAIRED_FROM
from mlcspec.engine.devices import self_check
from mlcspec.errors import MlcspecError
from mlcspec.runtime.cpu import Cpu
from mlcspec.runtime.library import Library
from mlcspec.runtime.model import Model
from mlcspec.stages.prepare import prepare
from support import VECTORS

PATHS = ("levers", "pulleys", GRAPHS)

pytestmark = pytest.mark.usefixtures("no_cached_checks")


@pytest.fixture
def fast(monkeypatch):
    monkeypatch.setattr(Cpu, "fast_paths", lambda self, manifest: PATHS)
    monkeypatch.setattr(self_check, "CPU_ROW_COUNTS", self_check.GPU_ROW_COUNTS)


def paths_in_use():
    with tiny(mode="disable") as engine:
        return loop_of(engine).target.library.fast_paths


def count_passes(monkeypatch):
    counts = []
    spoil(monkeypatch, lambda model, rows: counts.append(len(rows)))
    return counts


def run(*arguments, status):
    with pytest.raises(SystemExit) as ended:
        main([*map(str, arguments)])
    assert ended.value.code == status


def test_every_device_passes(device, capsys):
    run("doctor", "--check", VECTORS / "target", "--device", device, status=0)
    assert re.search(rf"{device} +ok .*same bits alone.* in batches", capsys.readouterr().out)


@pytest.mark.parametrize("count", sorted({*range(2, HELD_ROWS + 1), PAIRED_FROM, BLOCKED_FROM + 1}))
def test_each_count_of_rows_that_has_its_own_code_on_a_cpu_is_checked(monkeypatch, caplog, count):
    spoil(monkeypatch, lambda model, rows: len(rows) == count)
    paths_in_use()
    assert "depend on its batch" in caplog.text


def test_sound_paths_are_kept_in_silence(fast, caplog):
    assert paths_in_use() == PATHS and "self-check" not in caplog.text


@pytest.mark.parametrize("counts", [(1, 1), (2, 8), (9, 16), (17, 32), (33, 64), (65, 256)])
def test_a_path_that_is_one_bit_off_at_some_sizes_is_dropped(fast, monkeypatch, caplog, counts):
    least, most = counts
    spoil(
        monkeypatch,
        lambda m, rows: "pulleys" in m.library.fast_paths and least <= len(rows) <= most,
    )
    with tiny("eagle", **CHAIN) as engine:
        loop = loop_of(engine)
        assert (
            loop.target.library.fast_paths
            == loop.drafters[0].model.library.fast_paths
            == ("levers", GRAPHS)
        )
    assert "not exact with pulleys. It will run without pulleys" in caplog.text


@pytest.mark.parametrize(("path", "kept"), [("levers", PATHS), (GRAPHS, PATHS[:2])])
def test_kernels_may_round_their_own_way_but_a_graph_may_not(fast, monkeypatch, path, kept):
    spoil(monkeypatch, lambda model, rows: path in model.library.fast_paths, round_otherwise)
    assert paths_in_use() == kept


def test_only_engines_with_one_set_of_kernels_share_answers_and_prefixes(monkeypatch, tmp_path):
    def start(*paths):
        monkeypatch.setattr(Cpu, "fast_paths", lambda self, manifest: paths)
        settings = {"quantization": "q0f32", "speculative_mode": "disable"}
        with Engine(VECTORS / "target", "cpu", prefix_cache_dir=tmp_path, **settings) as engine:
            usage = engine.generate(list(range(140)), max_tokens=1).usage
            return engine.core.fingerprint(), usage.cached_tokens

    first, _ = start("levers")
    assert start("levers", GRAPHS) == (first, 128)
    other, cached = start(GRAPHS)
    assert other != first and not cached


def test_of_two_paths_that_fail_only_together_one_is_kept(fast, monkeypatch):
    spoil(monkeypatch, lambda model, rows: {"levers", GRAPHS} <= {*model.library.fast_paths})
    assert paths_in_use() == ("levers", "pulleys")


def test_a_graph_that_replays_stale_inputs_is_dropped(fast, monkeypatch):
    seen, captured, forward = Counter(), {}, Model.forward

    def replaying(model, rows):
        seen[shape := (model.library.fast_paths, len(rows))] += 1
        if GRAPHS in model.library.fast_paths and seen[shape] >= 2:
            rows = captured.setdefault(shape, rows)
        return forward(model, rows)

    monkeypatch.setattr(Model, "forward", replaying)
    assert paths_in_use() == ("levers", "pulleys")


@pytest.mark.parametrize("lost", [False, True])
def test_a_path_that_raises_is_dropped(fast, monkeypatch, lost):
    failures = []

    def fail(model, rows):
        if "levers" in model.library.fast_paths or (lost and failures):
            failures.append(rows)
            raise MlcspecError("An illegal instruction.")

    spoil(monkeypatch, fail)
    if lost:
        with pytest.raises(MlcspecError, match=r"illegal instruction.*Start again"):
            paths_in_use()
        failures.clear()
    assert paths_in_use() == (() if lost else ("pulleys", GRAPHS))


def test_after_a_device_was_lost_its_plain_kernels_are_still_checked(fast, monkeypatch, caplog):
    spoil(monkeypatch, Mock(side_effect=MlcspecError("An illegal instruction.")))
    with pytest.raises(MlcspecError, match="Start again"):
        paths_in_use()
    spoil(monkeypatch, lambda model, rows: len(rows) > 1)
    assert paths_in_use() == () and "depend on its batch" in caplog.text


def test_where_batches_differ_rows_run_alone_and_answers_hold(
    monkeypatch, caplog, no_cached_checks
):
    def answers():
        with tiny("eagle", **CHAIN) as engine:
            outputs = engine.generate(PROMPTS[:3], max_tokens=8, **SEEDED)
            logits = engine.eval(range(20), logits_all=True)
        return [output.token_ids for output in outputs], logits.tobytes()

    expected = answers()
    next(no_cached_checks.iterdir()).unlink()
    spoil(monkeypatch, lambda model, rows: len(rows) > 1)
    assert answers() == expected
    assert "depend on its batch. It will run one row at a time" in caplog.text


def test_a_result_is_remembered_for_one_library_device_and_driver(monkeypatch, no_cached_checks):
    def is_checked(**settings):
        passes = count_passes(monkeypatch)
        tiny(mode="disable", **settings).close()
        assert sum(passes) < 64, "start-up on a CPU must stay cheap"
        return passes != [1]

    assert is_checked() and not is_checked()
    next(no_cached_checks.iterdir()).write_text("{")
    assert is_checked() and not is_checked()
    assert is_checked(quantization="q4f16_1")
    monkeypatch.setattr(Cpu, "driver", "a newer one")
    assert is_checked() and not is_checked()


def test_a_cache_that_cannot_be_written_does_not_stop_start_up(fast, no_cached_checks):
    no_cached_checks.touch()
    assert paths_in_use() == PATHS


def test_broken_weights_are_not_held_against_the_device_nor_for_it(no_cached_checks):
    target = prepare(VECTORS / "target", None, "cpu", "q0f32")
    tensors = target.weights.tensors | {"final_norm": np.full(64, np.nan, np.float32)}
    library = Library(Cpu(), target.library, tensors)
    assert not self_check.check(library, tensors).faults() and not no_cached_checks.exists()


def test_doctor_checks_again_and_later_starts_go_by_that(fast, monkeypatch, caplog, capsys):
    broken = [True]
    spoil(monkeypatch, lambda model, rows: broken and "levers" in model.library.fast_paths)
    assert paths_in_use() == PATHS[1:]
    command = re.search("To check again: mlcspec (.*)", caplog.text)[1].split()
    run(*command, status=1)
    assert re.search("cpu +failed .*not exact with levers", capsys.readouterr().out)
    broken.clear()
    assert paths_in_use() == PATHS[1:]
    run(*command, status=0)
    assert paths_in_use() == PATHS


@pytest.mark.faults
def test_doctor_needs_no_model(mlcspec):
    assert re.search("cpu +ok .*same bits", mlcspec("doctor", "--check", "--device", "cpu"))


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["--device", "cpu"], "Add --check"),
        (["--check", "--model-lib", "a.so"], "needs its model"),
        (["--check", "--device", "gpu"], "Unknown device"),
        (["--check", VECTORS / "eagle", "--device", "cpu"], "cannot run alone"),
    ],
)
def test_doctor_names_a_mistake(capsys, arguments, fix):
    run("doctor", *arguments, status=1)
    assert fix in capsys.readouterr().err
