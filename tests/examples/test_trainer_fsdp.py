"""The Trainer example runs at a tiny size, and saves a trained model that transformers loads."""

import contextlib
import io
import runpy
import sys
from unittest.mock import patch

import tokenizers
import torch
import transformers

from tests.support.launch import ROOT
from tests.support.models import tiny
from tests.support.trainers import launched


def example(*arguments):
    with (
        launched(),
        patch.object(sys, "argv", ["", *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        runpy.run_path(str(ROOT / "examples" / "trainer_fsdp.py"), run_name="__main__")
    return out.getvalue()


def test_example_trains_evaluates_and_saves(ranks, tmp_path):
    letters = {letter: index for index, letter in enumerate("?abcdefghijklmnopqrstuvwxyz")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, [], unk_token="?"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path / "model")
    tiny().save_pretrained(tmp_path / "model")
    options = ("--model", tmp_path / "model", "--steps", 2, "--tokens", 24, "--output", tmp_path / "out")
    printed = ranks(2).run(example, *options)[0]
    assert (printed.count("'loss'"), printed.count("'eval_loss'")) == (2, 1)
    trained = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    for after, before in zip(trained.parameters(), tiny().parameters(), strict=True):
        assert 0 < torch.dist(after, before, torch.inf) < 1e-3
