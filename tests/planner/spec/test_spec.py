"""Specs as people type them read as the clean one does, and bad ones get a place, a key and a mend."""

import codecs
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import planner
from planner.plan import compiled_of

CLEAN = """\
dtype: bfloat16
topology:
  cp: 8
  strategy: hybrid
  ulysses: 2
sequences:
  text:
    length: 131072
    layout: per_document
attention:
  decoder:
    heads: 32
    kv_heads: 8
    head_dim: 128
"""


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(text):
        (tmp_path / "a.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return compiled_of(planner.compile("a.yaml")).spec

    return read


SAME = {
    "byte order mark": codecs.BOM_UTF8 + CLEAN.encode(),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "UTF-16": CLEAN.encode("utf-16"),
    "UTF-16 without a mark": CLEAN.encode("utf-16-be"),
    "Windows-1252 comment": ("# größe\n" + CLEAN).encode("cp1252"),
    "no-break spaces": CLEAN.replace("  ", "\xa0\xa0"),
    "code fence": f"```yaml\n{CLEAN}```\n",
    "full-width letters": CLEAN.replace("hybrid", "".join(chr(ord(letter) + 0xFEE0) for letter in "hybrid")),
    "document markers": f"---\n{CLEAN}...\n",
    "blank keys": CLEAN + "    window:\nloss:\n",
    "merge key": CLEAN.replace("    heads: 32\n", "    <<: &shapes {heads: 32, kv_heads: 1}\n"),
    "alias": CLEAN.replace("cp: 8", "cp: &eight 8").replace("kv_heads: 8", "kv_heads: *eight"),
    "letter case": CLEAN.replace("hybrid", "Hybrid").replace("per_document", "Per-Document"),
    "short dtype": CLEAN.replace("bfloat16", "BF16"),
    "MindSpeed's name": CLEAN.replace("hybrid", "hybrid_cp_algo"),
    **{text: CLEAN.replace("131072", text) for text in ("128k", "128K", "0.125M", "131_072", "131,072", "'131072'")},
}


@pytest.mark.parametrize("form", SAME)
def test_a_spec_as_people_save_it_reads_as_the_clean_one(read, form):
    assert read(SAME[form]) == read(CLEAN)


BAD = [
    (
        "ulysses: 2",
        "ulysses: 3",
        "a.yaml:5: topology.ulysses is 3, which does not divide topology.cp (8). Use 1, 2, 4 or 8.",
    ),
    ("strategy:", "stratgy:", "a.yaml:4: topology.stratgy is not a key of topology. Did you mean strategy?"),
    (
        "kv_heads:",
        "kvheads:",
        "a.yaml:13: attention.decoder.kvheads is not a key of attention.decoder. Did you mean kv_",
    ),
    ("hybrid", "hybird", "a.yaml:4: topology.strategy is hybird. Did you mean hybrid?"),
    ("hybrid", "ring", "a.yaml:5: topology.ulysses is 2, but the ring strategy has an all-to-all degree of 1."),
    ("dtype: bfloat16", "cp: 8", "a.yaml:1: cp is not a key of a spec. Indent it under topology."),
    ("  cp: 8\n", "", "a.yaml:2: topology.cp is missing. Add it, like `cp: 2`."),
    ("ulysses: 2", "cp: 2", "a.yaml:5: topology.cp is repeated: it is on line 3 too."),
    ("cp: 8", "cp: true", "a.yaml:3: topology.cp is true, which is not a number."),
    ("cp: 8", "cp: 010", "a.yaml:3: topology.cp is 010, which YAML reads as octal."),
    ("cp: 8", "cp: 1:30", "a.yaml:3: topology.cp is 1:30, which is not a number."),
    ("cp: 8", "cp: 2.5", "a.yaml:3: topology.cp is 2.5, which is not a whole number."),
    ("cp: 8", "cp: 0", "a.yaml:3: topology.cp is 0. Use a number from 1 to"),
    ("cp: 8", "cp: 8\n  tp: 3", "a.yaml:4: topology.tp is 3, which does not divide the 8 KV heads"),
    ("  cp: 8", "\tcp: 8", "a.yaml:3: This line is indented with a tab"),
    ("cp: 8", "cp: [8", "This is not valid YAML"),
    ("cp: 8", "cp: 8\x01", "a.yaml:3: This line holds a control character."),
    ("cp: 8", "cp: !!python/object/apply:os.getpid []", "a.yaml:3: topology.cp has the tag"),
    (
        "length: 131072",
        "documents: [70,000, 40,000]",
        "a.yaml:8: sequences.text.documents has 70,000, which YAML reads",
    ),
    (
        "length: 131072",
        "documents: [70,500, 40,500]",
        "a.yaml:8: sequences.text.documents has 70,500, which YAML reads",
    ),
    ("length: 131072", "documents: [5, 0]", "a.yaml:8: sequences.text.documents has an entry (number 2) that is 0."),
    (
        "layout: per_document",
        "documents: [5]",
        "a.yaml:9: sequences.text.documents add up to 5, but the length is 131,072",
    ),
    ("layout: per_document", "prefix: 5", "a.yaml:9: sequences.text.prefix has no effect without `mask: prefix_lm`"),
    ("kv_heads: 8", "kv_heads: 5", "a.yaml:13: attention.decoder.kv_heads is 5, which does not divide heads (32)."),
    (
        "kv_heads: 8",
        "sequence: txt",
        "a.yaml:13: attention.decoder.sequence is txt, which is not in sequences. Did you",
    ),
    ("kv_heads: 8", "mask: prefix_lm", "a.yaml:7: sequences.text.prefix is missing"),
    ("dtype: bfloat16", "version: 2", "a.yaml:1: version is 2, but this release reads up to 1. Upgrade seqplan."),
    (CLEAN, "# nothing\n", "a.yaml:1: The spec is empty."),
    (CLEAN, "- cp: 2\n", "a.yaml:1: The spec is a list. Write a mapping"),
    (CLEAN, f"{CLEAN}---\n{CLEAN}", "a.yaml:15: A second YAML document starts here."),
    (CLEAN, "a: " + "[" * 100, "nests deeper than"),
    (
        CLEAN,
        "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
        "aliases expanded",
    ),
]


@pytest.mark.parametrize(("old", "new", "message"), BAD, ids=[message[:60] for *_, message in BAD])
def test_a_bad_spec_gets_its_line_its_key_and_a_mend(read, old, new, message):
    with pytest.raises(planner.SpecError) as caught:
        read(CLEAN.replace(old, new))
    assert message in str(caught.value)


def test_all_faults_are_reported_at_once(read):
    with pytest.raises(planner.SpecError) as caught:
        read(CLEAN.replace("bfloat16", "int4").replace("cp: 8", "cp: many").replace("head_dim", "dim"))
    assert [line.split()[0] for line in str(caught.value).splitlines()] == ["a.yaml:1:", "a.yaml:3:", "a.yaml:14:"]


def test_a_list_without_spaces_is_a_list(read):
    assert read(CLEAN.replace("length: 131072", "documents: [300,700]")).sequences["text"].documents == (300, 700)


def test_a_message_cannot_drive_the_terminal():
    with pytest.raises(planner.SpecError, match=r"topology\.\\x1b\[2J is not a key"):
        planner.compile({"topology": {"cp": 2, "\x1b[2J": 1}})


def test_an_unknown_name_suggests_a_shipped_spec():
    with pytest.raises(planner.SpecError, match=r"no such file.*Did you mean llama3-8b-128k"):
        planner.compile("llama3-8b")


WORDS = ["cp", "text", "decoder", "topology", "sequences", "attention", "tensors", "loss", "heads", "head_dim", "dims"]
WORDS += ["documents", "length", "padding", "prefix", "mask", "full", "left", "kv_sequence", "format", "spec", "<<"]
junk = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 9) | st.floats() | st.text(max_size=3) | st.sampled_from(WORDS),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(WORDS) | st.integers(0, 1), inner, max_size=3)
    ),
    max_leaves=8,
)


def compiles_or_is_refused(source):
    try:
        return isinstance(planner.compile(source), planner.Plan)
    except planner.SpecError as error:
        return bool(str(error))


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(
    st.integers(0, len(CLEAN)), st.integers(0, 12), st.binary(max_size=4) | junk.map(lambda j: json.dumps(j).encode())
)
def test_any_text_gives_a_plan_or_a_spec_error(tmp_path_factory, start, removed, inserted):
    path = tmp_path_factory.getbasetemp() / "any.yaml"
    path.write_bytes(CLEAN.encode()[:start] + inserted + CLEAN.encode()[start + removed :])
    assert compiles_or_is_refused(path)


@settings(max_examples=300, derandomize=True, database=None, deadline=None)
@given(st.sampled_from(["topology", "sequences", "attention", "tensors", "loss"]), junk, st.booleans())
def test_any_dict_gives_a_plan_or_a_spec_error(section, value, named):
    assert compiles_or_is_refused({"topology": {"cp": 2}, section: {"text": value} if named else value})
