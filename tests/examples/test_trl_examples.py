"""The TRL examples print the numbers of one process: at a tiny size in the pool, and at their own under torchrun."""

import contextlib
import io
import re
import runpy
import sys
from unittest.mock import patch

import pytest
import tokenizers
import transformers

from tests.support.launch import ROOT, forked_run
from tests.support.models import tiny
from tests.support.trainers import launched

pytestmark = pytest.mark.imports("trl.trainer.sft_trainer", "trl.trainer.grpo_trainer")
EXAMPLES = ["trl_sft.py", "trl_grpo.py"]


def printed(name, *arguments):
    out = io.StringIO()
    with launched(), patch.object(sys, "argv", ["", *map(str, arguments)]), contextlib.redirect_stdout(out):
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return out.getvalue()


def assert_same_numbers(ours, theirs):
    """Trainer prints four digits."""
    pattern = r"'(?:loss|grad_norm|reward|entropy)': '?([-+.e\d]+)"
    found, expected = ([float(x) for x in re.findall(pattern, text)] for text in (ours, theirs))
    assert max(expected) > 0
    assert found == pytest.approx(expected, rel=2e-3, abs=1e-5)


@pytest.mark.sweep
@pytest.mark.parametrize("name", EXAMPLES)
def test_at_a_tiny_size(ranks, tmp_path, name):
    letters = {letter: index for index, letter in enumerate("?#$abcdefghijklmnopqrstuvwxyz ")}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    core.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="#", eos_token="$")
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}${% endfor %}"
    tokenizer.save_pretrained(tmp_path / "model")
    tiny(vocab_size=len(letters)).save_pretrained(tmp_path / "model")
    options = ("--model", tmp_path / "model", "--steps", 2, "--tokens", 200 if "sft" in name else 6)
    ours = ranks(2).run(printed, name, *options, "--output", tmp_path / "ranks")[0]
    assert_same_numbers(ours, printed(name, *options, "--cp", 1, "--output", tmp_path / "one"))
    assert (tmp_path / "ranks" / "model.safetensors").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", EXAMPLES)
def test_on_the_pretrained_model(tmp_path, name):
    ours = forked_run(f"examples/{name}", "--output", tmp_path / "ranks")
    assert_same_numbers(ours, printed(name, "--cp", 1, "--output", tmp_path / "one"))
