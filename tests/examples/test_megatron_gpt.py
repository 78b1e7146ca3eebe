"""The Megatron example trains as one process does, and the migration page shows its lines."""

import re

import pytest

from tests.support.launch import ROOT, forked_run

EXAMPLE = ROOT / "examples" / "megatron_gpt.py"


def losses(*options, ranks):
    return [float(loss) for loss in re.findall(r"loss (\S+)", forked_run(EXAMPLE, *options, ranks=ranks))]


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("split", "alone"), [((), ("--stock",)), (("--packed",), ("--packed",))], ids=["rows", "packs"]
)
def test_two_ranks_have_the_losses_of_one(split, alone):
    expected = losses(*alone, ranks=1)
    assert expected[3] < expected[0] - 0.2
    assert losses(*split, ranks=2) == pytest.approx(expected, abs=1e-4)


def test_the_migration_page_adds_the_lines_that_the_example_marks():
    added = re.findall(r"^\+ +(.+)$", (ROOT / "docs" / "migration.md").read_text().partition("## The FSDP2")[0], re.M)
    assert added == re.findall(r"^ +(.+)  # seqplan", EXAMPLE.read_text(), re.M)
