import io
from types import SimpleNamespace

import pytest

from mlcspec.cli import main


@pytest.fixture
def mlcspec(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, stdin="", status=0):
        capsys.readouterr()
        data = stdin if isinstance(stdin, bytes) else stdin.encode()
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        assert ending.value.code == status, err
        return SimpleNamespace(out=out, err=err)

    return run
