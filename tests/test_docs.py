"""The manual's code runs, its specs compile, its output is today's, and its links lead somewhere."""

import contextlib
import inspect
import os
import re
import runpy
import shlex
import textwrap
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import transformers
import yaml
from accelerate import Accelerator
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils.data import DataLoader
from typer.testing import CliRunner

import planner
import runtime
from examples.small_gpt import GPT
from planner.cli.main import app
from planner.spec.hardware import Hardware, read_hardware
from planner.spec.schema import Spec
from tests.runtime.adapters.hf.test_experts import made as experts
from tests.support import captioner as captions
from tests.support import own_model as meshes
from tests.support.launch import ROOT
from tests.support.models import tiny, token_ids
from tests.support.multimodal import batch_of_rows, one_large, tiny_multimodal
from tests.support.spies import sent_bytes
from tests.support.stack import plan_of, step
from tests.support.trainers import devices, launched, samples, texts, word_tokenizer

PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
FENCE = re.compile(r"^( *)```(\w*)\n(.*?)^\1```$", re.M | re.S)
IMPORTED = (contextlib, planner, runtime, torch, transformers, DataLoader, init_device_mesh, fully_shard, GPT)
IMPORTED += (parallelize_module, ColwiseParallel, RowwiseParallel)


class Block(NamedTuple):
    page: str
    heading: str
    text: str
    indented: bool

    def __str__(self):
        return f"{self.page}: {self.heading}"


def blocks(language):
    found = []
    for page, path in PAGES.items():
        text = path.read_text()
        for match in (match for match in FENCE.finditer(text) if match[2] == language):
            heading = headings(text[: match.start()])[-1]
            found.append(Block(page, heading, textwrap.dedent(match[3]), bool(match[1])))
    return found


def headings(text):
    return re.findall(r"^#+ (.+)$", FENCE.sub("", text), re.M)


def trainer():
    with open("spec.yaml", "w") as file:
        file.write("topology: {cp: 2}")
    arguments = transformers.TrainingArguments(".", use_cpu=True, max_steps=1, save_strategy="no", report_to=[])
    return {"model": tiny(), "arguments": arguments, "data": samples(8, 0)}


def loop():
    model = tiny()
    loader = DataLoader(samples(4, 0), 2)
    return {"plan": plan_of(cp=2), "model": model, "loader": loader, "optimizer": torch.optim.SGD(model.parameters())}


def with_trl():
    import datasets
    import trl

    config = trl.SFTConfig(".", use_cpu=True, bf16=False, max_steps=1, save_strategy="no", report_to=[])
    data = datasets.Dataset.from_dict({"text": texts(8, 0)})
    return loop() | {"trl": trl, "config": config, "data": data, "tokenizer": word_tokenizer()}


def with_lightning():
    import lightning

    return (names := loop()) | {"lightning": lightning, "devices": devices(), "batch": next(iter(names["loader"]))}


def external():
    names = {"plan": plan_of(cp=2, weights="external"), "model": tiny(), "policy": MixedPrecisionPolicy()}
    return names | {"then": lambda names: step(names["model"], tiny())}


def tensor_parallel():
    model, reference, x = meshes.made()

    def then(names):
        meshes.compare(model, reference, runtime.apply(names["plan"], model)(x), reference(x))

    return {"plan": plan_of(meshes.SPEC | meshes.TENSORS, cp=2, tp=2), "model": model, "then": then}


def cut_at_loading():
    """The manual's ep of 8 becomes 2."""
    with patch.object(model := experts(), "should_save_on_this_rank", bool, create=True):
        model.save_pretrained("experts")
    library = SimpleNamespace(
        DistributedConfig=lambda **sizes: transformers.DistributedConfig(**sizes | {"ep_size": 2})
    )
    loader = SimpleNamespace(from_pretrained=type(model).from_pretrained)
    names = {"plan": plan_of(cp=2), "transformers": library, "AutoModelForCausalLM": loader, "dist": dist}
    return names | {"folder": "experts", "then": lambda names: step(names["model"].train(), experts())}


def own_mesh():
    names = {"plan": plan_of(cp=2), "device": torch.device("cpu"), "dp": 1, "cp": 2, "tp": 1}
    return names | {"then": lambda names: step(runtime.apply(names["plan"], tiny()), tiny())}


def processed_images():
    batch = batch_of_rows("llava", one_large("llava"))
    names = {"model": tiny_multimodal("llava"), "labels": batch.pop("labels"), "text": "", "images": []}
    return names | {"processor": lambda **arguments: batch}


def own_tower():
    plan, model = planner.compile(yaml.safe_load(spec_under("multimodal", "Your own model"))), captions.Captioner()
    names = {"plan": plan, "patches": torch.randn(1, 24, 8), "embeddings": torch.randn(1, 20, 8)}
    vision = plan.bind({"text": 20, "vision": captions.IMAGES})
    names["tower"] = lambda x: model.tower(x, lambda *qkv: runtime.attention(vision, *qkv, name="vision"))
    names["merger"] = lambda x: model.merger(x.reshape(1, -1, 32))
    return names | {"put_into": lambda x, features: torch.cat([features, x[:, features.shape[1] :]], 1)}


def unedited_gpt():
    with open("gpt.yaml", "w") as file:
        file.write(spec_under("own-models", "Wrap it unedited"))

    def with_convolutions():
        model = GPT()
        for block in model.blocks:
            block.conv = nn.Conv1d(19, 19, 1)
            block.norm.register_forward_hook(lambda module, inputs, x, conv=block.conv: conv(x))
        return model

    return {"GPT": with_convolutions, "ids": token_ids(2, 19)}


def own_kernel():
    plan = plan_of(cp=2).bind({"text": 11})
    whole = {name: torch.randn(1, heads, 11, 4) for name, heads in zip("qkv", (12, 4, 4), strict=True)}

    def my_kernel(*tensors):
        return F.scaled_dot_product_attention(*tensors, enable_gqa=True)

    def then(names):
        torch.testing.assert_close(names["out"], runtime.shard(plan, my_kernel(*whole.values()), 2))

    shards = {name: runtime.shard(plan, x, 2) for name, x in whole.items()}
    return shards | {"plan": plan, "my_kernel": my_kernel, "then": then}


def spec_under(page, heading):
    return next(block.text for block in blocks("yaml") if block[:2] == (page, heading))


# The ranks and the names that a fragment assumes. One that is not listed goes on from its page's first block.
FRAGMENTS = {
    "troubleshooting: Recovering from an error on one rank": (2, loop),
    "long-context: 2. Run it": (2, trainer),
    "frameworks: TRL": (2, with_trl),
    "frameworks: accelerate": (2, lambda: loop() | {"Accelerator": Accelerator, "on_cpu": True}),
    "frameworks: Lightning": (2, with_lightning),
    "training: Your own loop": (2, lambda: {"plan": plan_of(cp=2), "model": tiny(), "data": samples(8, 0)}),
    "training: `external`": (2, external),
    "training: Tensor parallelism": (4, tensor_parallel),
    "training: Expert parallelism": (2, cut_at_loading),
    "training: Your own mesh": (2, own_mesh),
    "multimodal: Multimodal and diffusion models": (2, processed_images),
    "multimodal: Your own model": (4, own_tower),
    "own-models: Wrap it unedited": (2, unedited_gpt),
    "own-models: Call your own kernel": (2, own_kernel),
}
PROGRAMS = [block for block in blocks("python") if not block.indented]


def run_block(index, folder):
    block, folder = PROGRAMS[index], folder / str(dist.get_rank())
    os.mkdir(folder)
    download = patch.object(
        transformers.AutoModelForCausalLM, "from_pretrained", lambda name, **_: tiny(vocab_size=1000)
    )
    with pytest.MonkeyPatch.context() as monkeypatch, launched(), download, sent_bytes() as sent:
        monkeypatch.chdir(folder)
        names = {}
        if str(block) in FRAGMENTS:
            names = {each.__name__: each for each in IMPORTED} | FRAGMENTS[str(block)][1]()
        elif not block.text.startswith("import"):
            exec(next(each.text for each in PROGRAMS if each.page == block.page), names)
        exec(block.text, names)
        if "then" in names:
            names["then"](names)
    return sum(sent)


def program(index):
    """Two of them import a large library."""
    marks = [pytest.mark.sweep] * (str(PROGRAMS[index]) in ("frameworks: TRL", "frameworks: Lightning"))
    return pytest.param(index, id=str(PROGRAMS[index]), marks=marks)


@pytest.mark.parametrize("index", list(map(program, range(len(PROGRAMS)))))
def test_python_in_the_manual_runs_on_real_ranks(ranks, tmp_path, index):
    size, _ = FRAGMENTS.get(str(PROGRAMS[index]), (2, None))
    sent = sum(ranks(size).run(run_block, index, tmp_path))
    assert bool(sent) == ("runtime." in PROGRAMS[index].text)


@pytest.mark.parametrize("block", [block for block in blocks("python") if block.indented], ids=str)
def test_an_excerpt_stands_in_the_source(block):
    sources = [ROOT / "planner/spec/hf_families.py", ROOT / "runtime/adapters/hf/families.py"]
    assert "".join(block.text.split()) in "".join("".join(path.read_text().split()) for path in sources)


@pytest.mark.parametrize("block", blocks("yaml"), ids=str)
def test_yaml_in_the_manual_is_valid(tmp_path, block):
    (path := tmp_path / "typed.yaml").write_text(block.text)
    if block.text.startswith("format: seqplan hardware"):
        assert read_hardware(path).name == yaml.safe_load(block.text)["name"]
    else:
        assert f"cp={yaml.safe_load(block.text)['topology']['cp']}" in repr(planner.compile(path))


@pytest.mark.parametrize("block", blocks("text"), ids=str)
def test_output_in_the_manual_is_what_the_command_prints(block):
    command, shown = block.text.split("\n", 1)
    printed = CliRunner().invoke(app, shlex.split(command)[2:], env={"COLUMNS": "120"}).output
    assert shown in printed


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!http)([^#)]*)#?(.*?)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / file if file else PAGES[page]
        assert target.exists(), file
        if anchor:
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings(target.read_text())]
            assert anchor in anchors, file
    assert page == "README" or f"(docs/{page}.md)" in PAGES["README"].read_text()


def keys_of(model):
    schema = model.model_json_schema()
    return {key for each in (schema, *schema["$defs"].values()) for key in each.get("properties", ())}


def test_every_key_of_a_spec_and_of_a_hardware_file_is_in_the_manual():
    spec, hardware = (set(re.findall(r"\w+", PAGES[page].read_text())) for page in ("spec", "cost-model"))
    assert keys_of(Spec) - keys_of(Hardware) <= spec
    assert keys_of(Hardware) <= hardware


def test_the_api_reference_is_that_of_todays_docstrings():
    assert PAGES["api"].read_text() == runpy.run_path(str(ROOT / "docs" / "write_api.py"))["reference"]()


@pytest.mark.parametrize("package", [planner, runtime], ids=["planner", "runtime"])
def test_each_public_function_says_what_it_takes_gives_and_raises(package):
    for function in filter(inspect.isfunction, (getattr(package, name) for name in package.__all__)):
        text = inspect.getdoc(function)
        assert all(word in text for word in ("Args:", "Returns:", "Raises:", "Example:", "ollective")), function
