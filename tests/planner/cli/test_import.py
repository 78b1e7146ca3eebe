"""`planner import` reads the flags of MindSpeed and Megatron, and runs nothing."""

import json
import random
import re
from pathlib import Path

import pytest
import yaml

import planner
from planner.cli.megatron import import_spec
from tests.support.plans import ranges_of

SCRIPT = r"""#!/bin/bash
# Llama's long run. Old: --context-parallel-size 2
set -e; source /opt/env.sh
export CUDA_DEVICE_MAX_CONNECTIONS=1
NPUS=8; NODES=2
TP=2
CP=${CP:-$(( NPUS * $NODES / TP ))}
readonly ALGO='hybrid_cp_algo'
SEQ=$((32 * 1024))  # it's 32k
STAMP=$(date +'%m-%d (%H)')

GPT_ARGS="
    --tensor-model-parallel-size ${TP} \
    --context-parallel-size $CP \
    --context-parallel-algo ${ALGO} \
    # --ulysses-degree-in-cp 4
    --ulysses-degree-in-cp=2 \
    --cp-window-size 2 --use-cp-send-recv-overlap \
    --seq-length ${SEQ} --micro-batch-size 1
"
MODEL_ARGS=(
    --num-layers 32  # that's all of them (8B)
    --hidden-size 4096
    --num-attention-heads "32"
    # --kv-channels 64
    --group-query-attention --num-query-groups 8
)
MODEL_ARGS+=(--bf16)
if [ -n "$PROFILE" ]; then
    GPT_ARGS="$GPT_ARGS --profile"
fi
UNUSED="--context-parallel-size 64"
cat > config.json <<EOF
{"note": "don't use --fp16"}
EOF
echo "starting with --context-parallel-size 1"
torchrun --nproc_per_node $NPUS pretrain_gpt.py \
    $GPT_ARGS "${MODEL_ARGS[@]}" \
    --calculate-per-sample-loss --save $CHECKPOINTS \
    2>&1 | tee logs/$STAMP.log
"""
SPEC = {
    "dtype": "bfloat16",
    "batch": 1,
    "topology": {"cp": 8, "strategy": "hybrid", "ulysses": 2, "inner_ring": 2, "tp": 2},
    "sequences": {"text": {"length": 32768, "layout": "zigzag"}},
    "attention": {"decoder": {"layers": 32, "heads": 32, "kv_heads": 8, "head_dim": 128, "mask": "causal"}},
    "loss": {"reduction": "sample_mean"},
}
CP, SHAPES = "--context-parallel-size", "--num-attention-heads 8 --hidden-size 64"


def imported(script, *arguments):
    text, left = import_spec(script, "train.sh", arguments)
    return yaml.safe_load(text), "\n".join(left)


@pytest.mark.parametrize(
    "saved",
    [
        SCRIPT.encode(),
        SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"),
        SCRIPT.replace("\n", "\r").encode("utf-16"),
        SCRIPT.replace("long", "längste").replace("    ", "\N{NO-BREAK SPACE}\t").encode("cp1252"),
        SCRIPT.replace("long", "长序列").replace("\\\n", "\\  \n").rstrip().encode("gbk"),
    ],
    ids=["plain", "windows", "utf-16", "pasted", "gbk"],
)
def test_a_script_as_people_save_it_gives_a_spec_that_verifies(run, tmp_path, saved):
    (tmp_path / "train.sh").write_bytes(saved)
    assert run("import", "train.sh", "-o", "spec.yaml") == (0, "", "")
    assert yaml.safe_load((tmp_path / "spec.yaml").read_text()) == SPEC
    assert "its plan is verified" in run("validate", "spec.yaml")[1]


def test_flags_may_stand_alone_or_override_a_script_and_no_file_is_lost(run, tmp_path):
    (tmp_path / "train.sh").write_text(SCRIPT)
    for words in ([CP, "4"], ["--", f"{CP}=4"], [f"{CP} 4"], ["torchrun", "x.py", CP, "4"], ["train.sh", CP, "4"]):
        assert yaml.safe_load(run("import", *words)[1])["topology"]["cp"] == 4
    status, out, errors = run("import", CP, "2", "--use-fused-ring-attention-update")
    assert (status, errors.split()[0]) == (0, "--use-fused-ring-attention-update")
    assert f"# {errors}" in out
    assert run("import", "train.sh", "-o", "train.sh")[::2] == (
        2,
        "train.sh exists. Remove it, or choose another name.\n",
    )
    assert run("import", "absent.sh")[0] == 2


def test_nothing_in_the_script_is_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MORE", "--fp16")
    spec, left = imported(f"touch a; S=$(touch b); L=`touch c`\nx {CP} 2 --seq-length $S --num-layers $L $MORE > d")
    assert not list(tmp_path.iterdir())
    assert "dtype" not in spec
    assert re.findall(r"train.sh:2: (\S+)", left) == ["$MORE", "--num-layers", "--seq-length"]


@pytest.mark.parametrize(
    ("flags", "topology", "layout"),
    [
        ("", {"strategy": "ring"}, "zigzag"),
        ("--cp-attention-mask-type general", {"strategy": "ring"}, "contiguous"),
        ("--attention-mask-type full --cp-window-size 1", {"strategy": "ring"}, "contiguous"),
        ("--context-parallel-algo ulysses_cp_algo", {"strategy": "ulysses"}, "contiguous"),
        ("--context-parallel-algo kvallgather_cp_algo", {"strategy": "allgather"}, "zigzag"),
        ("--context-parallel-algo kvallgather_cp_algo --reset-attention-mask", {"strategy": "allgather"}, "contiguous"),
        ("--context-parallel-algo adaptive_cp_algo", {"strategy": "direct"}, "balanced"),
        (
            "--context_parallel_algo hybrid_adaptive_cp_algo --ulysses-degree-in-cp 2",
            {"strategy": "direct", "ulysses": 2},
            "balanced",
        ),
        ("--cp-comm-type p2p", {"strategy": "ring"}, "zigzag"),
        ("--cp-comm-type a2a a2a --num-layers 2", {"strategy": "ulysses"}, "zigzag"),
        ("--cp-comm-type all_gather --reset-attention-mask", {"strategy": "allgather"}, "zigzag"),
        ("--context-parallel-algo mamba_cp_algo", {"strategy": "ulysses"}, "contiguous"),
        ("--cp-comm-type all_gather", {"strategy": "allgather"}, "zigzag"),
        (
            "--cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 4 2",
            {"strategy": "hybrid", "ulysses": 4},
            "megatron",
        ),
    ],
)
def test_each_algorithm_has_its_strategy_and_layout(flags, topology, layout):
    spec, left = imported(None, f"{CP} 8 --seq-length 64 {SHAPES} {flags}")
    assert (spec["topology"], spec["sequences"]["text"]["layout"], left) == ({"cp": 8, **topology}, layout, "")
    assert len(ranges_of(spec)) == 8


def test_imported_specs_deal_the_tokens_as_mindspeed_does():
    cases = json.loads((Path(__file__).parents[1] / "data" / "mindspeed_layouts.json").read_text())
    checked = 0
    for case in cases:
        if match := re.fullmatch(r"(\w+_cp_algo)(?:, (causal|general))?", case["mindspeed"]):
            flags = f"--context-parallel-algo {match[1]} --attention-mask-type {match[2] or 'causal'} {SHAPES}"
            spec, _ = imported(None, f"{CP} {case['cp']} --ulysses-degree-in-cp {case['ulysses']} {flags}")
            assert ranges_of(planner.compile(spec).bind({"text": case["documents"]})) == case["ranges"], case
            checked += 1
    assert checked >= 10


@pytest.mark.parametrize("comm_type", ["p2p", "a2a", "all_gather", "a2a+p2p", "p2p a2a+p2p a2a"])
def test_megatrons_flags_give_its_two_chunks_under_every_comm_type(comm_type):
    flags = f"{CP} 4 --seq-length 16 {SHAPES} --cp-comm-type {comm_type} --hierarchical-context-parallel-sizes 2 2"
    text, _ = import_spec(f"x {flags}", "train.sh")
    assert "Read as Megatron's flags" in text
    assert ranges_of(yaml.safe_load(text)) == [[[0, 2], [14, 16]], [[2, 4], [12, 14]], [[4, 6], [10, 12]], [[6, 10]]]


def test_a_comm_type_for_each_layer_gives_a_kind_of_attention_for_each_type():
    flags = "--cp-comm-type p2p a2a+p2p p2p a2a --hierarchical-context-parallel-sizes 2 2 --num-layers 4"
    text, _ = import_spec(f"x {CP} 4 --seq-length 32 {SHAPES} {flags}", "train.sh")
    kinds = yaml.safe_load(text)["attention"].values()
    assert [(kind["strategy"], kind["layers"]) for kind in kinds] == [("ring", 2), ("hybrid", 1), ("ulysses", 1)]
    assert 'name="decoder_ring" to runtime.attention in layers 0, 2.' in text
    assert "decoder_hybrid" in planner.compile(yaml.safe_load(text)).explain()


@pytest.mark.parametrize(
    "script",
    [
        f'ARGS="{CP} 4"',
        f"N=2; N=4; x {CP} 2 {CP} $N",
        f"N=4; A='{CP} $N'; x $A {CP} $N",
        f"export N=4\nsrun bash -c 'x {CP} $N'",
        f'N=4; CMD="x {CP} \\"$N\\""; echo $CMD; eval $CMD',
        f"main() {{\n  local N=4\n  x {CP} $N\n}}\nmain",
        f"function main {{ N=4; x {CP} $N; }}",
        f"N=4\nif a; then x {CP} $N; else y {CP} 4; fi",
        f': "${{N:=4}}"; N=2 y; x {CP} $N',
        f"N=${{1:-4}}; cd a && x {CP} $N &",
        f"x \\\n# {CP} 2 \\\n  {CP} 4",
        f"x {CP} 2 \\\n `# a remark` \\\n {CP} $((-9 / 2 + 2 ** 3))",
    ],
)
def test_shell_idioms(script):
    assert imported(script)[0]["topology"]["cp"] == 4


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (f"\nx {CP} $N", rf"train.sh:2: {CP} cannot be read. The script does not set \$N. Pass {CP} after"),
        (f"N=2\nif a; then N=4; fi\nx {CP} $N", "sets N under a condition"),
        (f"N=2\n[ a ] &&\n N=4\nx {CP} $N", "sets N under a condition"),
        (f"case $1 in\n a) N=2;;\n *) N=4;;\nesac\nx {CP} $N", "sets N under a condition"),
        (f'A="{CP} 2"; if a; then A=""; fi; x $A', "sets A under a condition"),
        (f"N=1; for N in 2 4; do x {CP} $N; done", "works out N as it runs"),
        (f"N=1; ((N *= 2)); x {CP} $N", "works out N as it runs"),
        (f"x {CP} 2\nx {CP} 4", "another value on line 2"),
        (f"x {CP} $((4 / 0))", "Its arithmetic"),
        (f"x {CP} $((2if 1 else 4))", "Its arithmetic"),
        (f"x {CP} $((0b10))", "Its arithmetic"),
        (f"x {CP} two", "is two, which is not a number"),
        (f"x {CP}", "is empty"),
        (f"x {CP} 4 --context-parallel-algo ulysses", "Did you mean ulysses_cp_algo"),
        (f"x {CP} 4 --context-parallel-algo hybrid_cp_algo", "needs --ulysses-degree-in-cp"),
        (f"x {CP} 4 --cp-comm-type a2a+p2p --hierarchical-context-parallel-sizes 2 4", "whose product"),
        (f"x {CP} 4 --cp-comm-type a2a p2p --num-layers 3", "2 values for 3 layers"),
        (f"x {CP} 4 --cp-window-size 3", r"topology\.inner_ring is 3"),
        (f'\nA="{CP} 4\nx $A', 'train.sh:2: This " is never closed'),
        ("python train.py --lr 1", "no flag of MindSpeed or Megatron"),
        ("A=aaaa\n" + "A=$A$A\n" * 40, "grow too large"),
        ("x " + "${A:-" * 5000, "nested more than"),
    ],
)
def test_what_cannot_be_known_is_an_error_with_its_line(script, message, recwarn):
    with pytest.raises(planner.SpecError, match=message):
        imported(script)
    assert not recwarn


def test_each_cp_flag_that_is_left_behind_is_named():
    flags = ["--ulysses-degree-in-cp", "--cp-window-size", "--cp-comm-type", "--adaptive-cp-only-reschedule"]
    flags += ["--context-parallel-kv-cache-policy", "--sliding-window", "--num-query-groups"]
    _, left = imported(f"x {CP} 4 --context-parallel-algo ulysses_cp_algo --lr 1 " + " 2 ".join(flags))
    assert sorted(re.findall(r"(\S+) was not carried over", left)) == sorted(flags)


def test_any_text_gives_a_spec_or_a_spec_error():
    generator, outcomes = random.Random(0), set()
    parts = [*re.findall(r"\S+|\s+", SCRIPT), *"\"'`$\\(){}#;&|<>=\0\x1b\x85\ud800٣", "$((", "${", "<<", ";;", "for "]
    for _ in range(400):
        words = re.findall(r"\S+|\s+", SCRIPT) if generator.random() < 0.6 else generator.choices(parts, k=30)
        for _ in range(generator.randint(1, 4)):
            at = generator.randrange(len(words) + 1)
            words[at : at + generator.randint(0, 3)] = generator.choices(parts, k=generator.randint(0, 2))
        try:
            text, _ = import_spec("".join(words), "a\nb.sh")
            outcomes.add(type(planner.compile(yaml.safe_load(text))))
        except planner.SpecError as error:
            text = str(error)
            outcomes.add(planner.SpecError)
        assert text.replace("\n", "").isprintable()
    assert outcomes == {planner.Plan, planner.SpecError}
