"""The demo runs as the README says."""

import re

import pytest
import tokenizers
import transformers

from tests.support.launch import torchrun
from tests.support.models import tiny


def differences(out):
    """The last two of the eight columns, from the rows that no other output has broken."""
    rows = re.findall(r"^(?: +[\d.]+){6} +(\S+) +(\S+)$", out, re.MULTILINE)
    return [float(number) for row in rows for number in row]


@pytest.mark.sweep
def test_finetuning_under_torchrun_matches_one_process(tmp_path):
    letters = {letter: index for index, letter in enumerate("?abcdefghijklmnopqrstuvwxyz ")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    tiny().save_pretrained(tmp_path)
    found = differences(torchrun("examples/finetune.py", "--model", tmp_path, "--steps", 2, "--tokens", 120))
    assert len(found) == 4
    assert max(found) <= 1e-4


@pytest.mark.slow
def test_the_pretrained_model_of_the_demo_matches_one_process():
    found = differences(torchrun("examples/finetune.py", "--steps", 1))
    assert len(found) == 2
    assert max(found) <= 1e-4
