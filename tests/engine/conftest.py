import pytest
from drafting import tiny
from published import checkpoint, serve  # noqa: F401

from mlcspec.engine.devices import self_check
from mlcspec.stages.convert_weight import convert_weight
from mlcspec.stages.gen_config import gen_config
from support import VECTORS


@pytest.fixture(scope="module", autouse=True)
def no_falling_back():
    """An engine drops an inexact fast path, which would hide the fault."""

    def restrict(result, library):
        assert not result.faults()

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(self_check.CheckResult, "restrict", restrict)
        yield


@pytest.fixture(scope="session")
def plain():
    with tiny(mode="disable", context_window_size=1100) as engine:
        yield engine


@pytest.fixture(scope="session")
def unquantized(tmp_path_factory):
    """Converted q0f32 folders of the vectors, by name. As a draft, "target" is perfect."""
    folders = {}
    for name in ("target", "eagle", "eagle3", "medusa"):
        folders[name] = folder = tmp_path_factory.mktemp(name)
        convert_weight(VECTORS / name, "q0f32", folder)
        gen_config(
            VECTORS / name,
            "q0f32",
            folder,
            base_model=None if name == "target" else str(VECTORS / "target"),
        )
    for name in ("dflash2", "dspark"):
        folders[name] = folder = tmp_path_factory.mktemp(name)
        convert_weight(source := VECTORS.parent / "drafts" / name, "q0f32", folder)
        gen_config(source, "q0f32", folder, base_model=str(VECTORS / "target"))
    return folders
