import sys

import pytest
import yaml

from planner.cli.main import main
from tests.support.plans import small_spec


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Run `planner ...` in a folder that holds small.yaml, and return the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)
    spec = small_spec(length=8, layout="zigzag", attention={"heads": 1, "kv_heads": 1})
    (tmp_path / "small.yaml").write_text(yaml.safe_dump(spec))

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["planner", *arguments])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run
