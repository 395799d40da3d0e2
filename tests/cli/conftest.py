import pytest

from symdims._cli.command import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "80")

    def run(*args):
        status = main([str(arg) for arg in args])
        return status, *capsys.readouterr()

    return run
