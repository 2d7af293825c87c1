"""Which of the GPU cases CI runs."""

from itertools import product
from pathlib import Path
from types import SimpleNamespace

import pytest

import hardware

KINDS = ["opencl", "vulkan", "cuda"]


class Case:
    path, originalname = Path("compiler/test_one.py"), "one test"

    def __init__(self, **parameters):
        self.callspec = SimpleNamespace(params=parameters)

    def iter_markers(self, name):
        return []


@pytest.mark.parametrize(
    ("sizes", "runs"), [((), 3), ((4,), 12), ((2, 2), 6), ((5, 3), 16), ((3, 3, 3), 28)]
)
def test_every_value_meets_every_kind_and_every_combination_runs(monkeypatch, sizes, runs):
    monkeypatch.setattr(hardware, "KINDS", KINDS)
    combinations = list(product(*map(range, sizes)))
    cases = [
        Case(device=kind, **dict(zip("abc", values, strict=False)))
        for kind, values in product(["cpu", *KINDS], combinations)
    ]
    kept = {kind: [] for kind in ["cpu", *KINDS]}
    for case in hardware.in_turn(cases):
        kind, *values = case.callspec.params.values()
        kept[kind].append(tuple(values))
    assert kept.pop("cpu") == combinations
    for chosen in kept.values():
        assert chosen and tuple(len({*values}) for values in zip(*chosen, strict=True)) == sizes
    assert set().union(*kept.values()) == set(combinations)
    assert sum(map(len, kept.values())) <= runs


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [(KINDS, {"opencl": [0, 2], "vulkan": [0], "cuda": [1]}), (["vulkan"], {"vulkan": [0, 1, 2]})],
)
def test_the_kinds_share_out_the_engines_cases(monkeypatch, kinds, expected):
    monkeypatch.setattr(hardware, "KINDS", kinds)
    monkeypatch.setattr(Case, "path", Path("engine/test_exactness.py"))
    cases = [Case(device=kind, a=value) for kind, value in product(kinds, range(3))]
    kept = [tuple(case.callspec.params.values()) for case in hardware.in_turn(cases)]
    assert {kind: [a for k, a in kept if k == kind] for kind in kinds} == expected


@pytest.mark.parametrize(("values", "on_vulkan"), [((), []), ((0, 2), [1])])
def test_slow_cases_are_left_to_the_other_kinds(monkeypatch, values, on_vulkan):
    monkeypatch.setattr(hardware, "KINDS", KINDS)
    monkeypatch.setattr(Case, "iter_markers", lambda *_: [pytest.mark.slow_on("vulkan", *values)])
    cases = [Case(device=kind, a=value) for kind, value in product(KINDS, range(3))]
    kept = [tuple(case.callspec.params.values()) for case in hardware.in_turn(cases)]
    assert [[a for k, a in kept if k == kind] for kind in KINDS] == [
        [0, 1, 2],
        on_vulkan,
        [0, 1, 2],
    ]
