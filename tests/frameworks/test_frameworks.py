"""Under `runtime run`, each framework trains from its YAML file with the losses and weights of one process.

`make frameworks` builds their environments, each at its own pinned versions.
"""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest
import torch
import yaml
from safetensors.torch import load_file

import planner
from planner.plan import compiled_of
from runtime.tools.launch.frameworks import _count_replicas
from tests.support.launch import ROOT
from tests.support.models import tiny
from tests.support.sweeps import slow
from tests.support.trainers import texts, word_tokenizer

STEP = {"learning_rate": 0.2, "gradient_accumulation_steps": 2, "logging_steps": 1, "seed": 3}
TRAINER = STEP | {"per_device_train_batch_size": 2, "num_train_epochs": 1, "optim": "sgd", "report_to": "none"}
TRAINER |= {"use_cpu": True, "bf16": False, "fp16": False, "save_strategy": "epoch", "lr_scheduler_type": "linear"}


def trl(inputs, output):
    return TRAINER | {"model_name_or_path": f"{inputs}/model", "dataset_name": f"{inputs}/text", "output_dir": output}


def swift(inputs, output):
    model = {"model": f"{inputs}/model", "model_type": "llama", "template": "default", "torch_dtype": "float32"}
    data = {"dataset": f"{inputs}/alpaca/train.json", "dataloader_num_workers": 0, "load_from_cache_file": False}
    return TRAINER | model | data | {"tuner_type": "full", "output_dir": output, "check_model": False}


def llamafactory(inputs, output):
    model = {"model_name_or_path": f"{inputs}/model", "template": "default", "finetuning_type": "full", "stage": "sft"}
    return (
        TRAINER
        | model
        | {"dataset": "train", "dataset_dir": f"{inputs}/alpaca", "output_dir": output, "do_train": True}
    )


def axolotl(inputs, output):
    model = {"base_model": f"{inputs}/model", "bf16": False, "fp16": False, "float32": True, "sequence_len": 128}
    data = {
        "datasets": [{"path": f"{inputs}/alpaca/train.json", "ds_type": "json", "type": "alpaca"}],
        "dataset_num_proc": 1,
    }
    run = {"micro_batch_size": 2, "num_epochs": 1, "optimizer": "sgd", "lr_scheduler": "linear", "warmup_ratio": 0.5}
    return (
        STEP
        | model
        | data
        | run
        | {
            "output_dir": output,
            "gradient_checkpointing": True,
            "dataloader_num_workers": 0,
            "dataloader_prefetch_factor": None,
        }
    )


# Each framework's environment, module, and the words before its YAML file.
PROGRAMS = {
    trl: (None, "trl.scripts.sft", ["--config"]),
    swift: ("ms-swift", "swift.cli.sft", []),
    llamafactory: ("llamafactory", "llamafactory.launcher", []),
    axolotl: ("axolotl", "axolotl.cli.train", []),
}


@pytest.fixture
def inputs(tmp_path):
    tokenizer = word_tokenizer()
    tokenizer.add_special_tokens({"bos_token": "<unk>"})
    tokenizer.save_pretrained(tmp_path / "model")
    tiny(pad_token_id=0, bos_token_id=1, eos_token_id=2, max_position_embeddings=256).save_pretrained(
        tmp_path / "model"
    )
    # The class's name in transformers 5 is unknown to some of the older releases.
    saved = json.loads((path := tmp_path / "model/tokenizer_config.json").read_text())
    path.write_text(json.dumps(saved | {"tokenizer_class": "PreTrainedTokenizerFast"}))
    pairs = list(zip(texts(16, 0), texts(16, 1), strict=True))
    tables = {
        "text/train.json": [{"prompt": prompt, "completion": answer} for prompt, answer in pairs],
        "alpaca/train.json": [{"instruction": prompt, "input": "", "output": answer} for prompt, answer in pairs],
        "alpaca/dataset_info.json": {"train": {"file_name": "train.json"}},
    }
    for name, table in tables.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(json.dumps(table))
    return tmp_path


def run(framework, inputs, name, changes, ranks):
    """With one rank, the framework runs without seqplan."""
    environment, module, words = PROGRAMS[framework]
    python = sys.executable if environment is None else ROOT / f".venv-{environment}/bin/python"
    (config := inputs / f"{name}.yaml").write_text(yaml.safe_dump(framework(inputs, str(inputs / name)) | changes))
    start = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        f"--nproc-per-node={ranks}",
        "-m",
        "runtime",
        "run",
        "--cp=2",
    ]
    program = ["-m", module, *words, config]
    if ranks == 1:
        start, program = [], ["-m", "swift.cli.main", "sft", config] if framework is swift else program
    variables = {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "ACCELERATE_USE_CPU": "true"}
    variables |= {
        "AXOLOTL_DO_NOT_TRACK": "1",
        "HF_DATASETS_CACHE": str(inputs / "cache"),
        "MODELSCOPE_CACHE": str(inputs),
    }
    command = ["timeout", "280", python, *start, *program]
    return subprocess.run(command, env=os.environ | variables, cwd=inputs, capture_output=True, text=True, check=False)


def trained(framework, inputs, name, changes, ranks):
    """The log of each step, and the last weights."""
    done = run(framework, inputs, name, changes, ranks)
    assert done.returncode == 0, f"{done.stdout[-2000:]}\n{done.stderr[-9000:]}"
    (folder,) = (inputs / name).rglob("checkpoint-*")
    logs = json.loads((folder / "trainer_state.json").read_text())["log_history"]
    return [log for log in logs if "loss" in log], load_file(next(folder.glob("*.safetensors")))


@pytest.mark.parametrize(
    ("framework", "changes", "ranks"),
    [
        pytest.param(trl, {}, 2, marks=pytest.mark.sweep),
        slow(swift, {}, 2),
        slow(swift, {"tuner_type": "lora", "lora_dropout": 0.0, "learning_rate": 1.0}, 4),
        slow(llamafactory, {}, 2),
        slow(llamafactory, {"finetuning_type": "lora", "learning_rate": 1.0}, 4),
        slow(axolotl, {}, 2),
    ],
    ids=lambda value: getattr(value, "__name__", None),
)
def test_losses_and_weights_are_those_of_one_process(inputs, framework, changes, ranks):
    logs, weights = trained(
        framework, inputs, "ranks", changes | {"per_device_train_batch_size": 1} if ranks == 4 else changes, ranks
    )
    expected, expected_weights = trained(framework, inputs, "one", changes, 1)
    assert len(expected) == 4
    for key in ("loss", "grad_norm", "learning_rate"):
        assert [log[key] for log in logs] == pytest.approx([log[key] for log in expected], rel=2e-4), key
    torch.testing.assert_close(weights, expected_weights, rtol=1e-4, atol=1e-5)
    assert all(log["seqplan/local_tokens"] < 0.7 * log["seqplan/tokens"] for log in logs)


@pytest.mark.slow
def test_swifts_own_sequence_parallelism_is_refused(inputs):
    done = run(swift, inputs, "ranks", {"sequence_parallel_size": 2}, 2)
    assert done.returncode
    assert "own sequence_parallel_size is 2. Remove it" in done.stderr, done.stderr[-4000:]


def test_so_is_axolotls():
    """Without a GPU, Axolotl refuses such a file before seqplan sees it."""
    compiled = compiled_of(planner.compile({"topology": {"cp": 2}}))
    with pytest.raises(ValueError, match="own context_parallel_size is 2"):
        _count_replicas(compiled, print, {"context_parallel_size": 2})


def test_the_manual_has_the_command_of_each():
    commands = re.findall(r"^torchrun .* -m runtime run .* -m (.+)$", (ROOT / "docs/frameworks.md").read_text(), re.M)
    assert [shlex.split(command)[:-1] for command in commands] == [
        [name, *words] for _, name, words in PROGRAMS.values()
    ]
