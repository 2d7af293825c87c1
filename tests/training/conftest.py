import pytest

from mlcspec.cli import main
from support import VECTORS


@pytest.fixture
def train_draft(capsys):
    """Runs the command on the tiny model, in this process, and returns all that it printed."""

    def run(*arguments, model=VECTORS / "target", status=0):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ending:
            main(["train_draft", str(model), "--quantization", "q0f32", *map(str, arguments)])
        printed = "".join(capsys.readouterr())
        assert ending.value.code == status, printed
        return printed

    return run
