"""`explain --html`, read as text and as a browser draws it."""

import html
import json
import os
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser

import numpy as np
import pytest

import planner
from planner.cost.prediction import predict
from planner.explain.export import as_dot
from planner.explain.html import as_html
from planner.explain.html.heatmaps import owners, traffic_matrix
from planner.plan import compiled_of
from tests.support.machines import machine
from tests.support.plans import explained, small_spec

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
PICTURES = {"token layout", "mask by owner", "traffic matrix", "timeline"}
ODD = '<b id="odd">&amp;</b></title>" x=\'[red]\\N\x1b[31m'
SPELLED = ODD.replace("\x1b", "\\x1b")
# The browser lays the page out in a frame, and this script reports what it drew there.
PROBE = """<iframe width="1200" height="900" srcdoc="{page}"></iframe><pre></pre><script>
onload = async () => {{
  const page = frames[0].document, all = name => [...page.querySelectorAll(name)], colours = {{}};
  for (const each of all("image")) {{
    const image = new Image(), canvas = document.createElement("canvas");
    await new Promise(done => {{ image.onload = image.onerror = done; image.src = each.getAttribute("href") }});
    [canvas.width, canvas.height] = [image.width, image.height];
    const pen = canvas.getContext("2d");
    pen.drawImage(image, 0, 0);
    const pixels = new Uint32Array(pen.getImageData(0, 0, image.width, image.height).data.buffer);
    colours[each.parentNode.ariaLabel] = new Set(pixels).size;
  }}
  const boxes = svg => [...svg.querySelectorAll("text")].map(t => t.getBoundingClientRect()).filter(box => box.width);
  const meet = (a, b) => a.left < b.right && b.left < a.right && a.top + 2 < b.bottom && b.top + 2 < a.bottom;
  document.querySelector("pre").textContent = JSON.stringify({{
    colours, text: page.body.innerText, odd: all("#odd").length,
    pictures: all("svg").filter(svg => svg.getBoundingClientRect().width > 300).map(svg => svg.ariaLabel),
    clashes: all("svg").map(boxes).flatMap(own => own.filter((a, i) => own.slice(0, i).some(b => meet(a, b)))).length,
    width: page.documentElement.scrollWidth, height: page.documentElement.scrollHeight,
  }});
}}</script>"""


def odd_plan(cp=2):
    return planner.compile(
        {
            "topology": {"cp": cp, "hardware": machine(300, 100, name=ODD)},
            "sequences": {ODD: {"documents": [3000 * cp, 700 * cp, 396 * cp]}},
            "attention": {ODD: {"heads": 8, "head_dim": 64}},
        }
    )


def elements(page):
    found, parser = [], HTMLParser()
    parser.handle_starttag = lambda name, attributes: found.append((name, dict(attributes)))
    parser.feed(page)
    return found


def test_the_command_writes_one_file_that_refers_to_nothing_outside_it(tmp_path):
    command = [sys.executable, "-m", "planner", "explain", "mistral-7b-packed", "--html", tmp_path / "plan.html"]
    assert "Predicted on" in subprocess.check_output(command, text=True, timeout=120)
    assert os.listdir(tmp_path) == ["plan.html"]
    page = (tmp_path / "plan.html").read_text()
    assert {attributes.get("aria-label") for _, attributes in elements(page)} > PICTURES
    addresses = [
        value for _, attributes in elements(page) for key, value in attributes.items() if key in ("href", "src")
    ]
    assert {address[:22] for address in addresses} == {"data:image/png;base64,"}
    assert not re.search(r"https?://|url\(|@import|<script", page)


def test_names_stay_text_in_the_page_the_graph_and_the_terminal():
    plan = odd_plan()
    page, dot, text = as_html(compiled_of(plan)), as_dot(compiled_of(plan)), plan.explain()
    assert not any("id" in attributes for _, attributes in elements(page))
    for words in (f"Sequence {SPELLED}", f"Attention {SPELLED}", f"Predicted on {SPELLED}", f"for {SPELLED}"):
        assert html.escape(words) in page
        assert words in text
    assert "odd" in dot
    assert "odd" not in re.sub(r'"(?:[^"\\]|\\.)*"', "", dot)
    assert "\x1b" not in page + dot + text


@pytest.mark.parametrize("strategy", ["ring", "direct"])
def test_each_visible_pair_has_the_colour_of_its_owner(strategy):
    plan = planner.compile(small_spec(3, strategy, documents=[20, 13], layout="zigzag", attention={"window": 7}))
    expected = np.full((33, 33), -1)
    for rank, ranges in enumerate(explained(plan)["sequences"]["text"]["ranges"]):
        for q in (q for start, stop in ranges for q in range(start, stop)):
            expected[q, max(q - 6, 20 * (q >= 20)) : q + 1] = rank
    assert np.array_equal(owners(compiled_of(plan), "decoder", 64), expected)


def test_the_picture_of_a_general_mask_hides_what_the_mask_hides():
    mask = np.random.default_rng(0).random((24, 24)) < 0.5
    plan = planner.compile(small_spec(attention={"mask": "general"})).bind({"text": 24}, masks={"decoder": mask})
    assert np.array_equal(owners(compiled_of(plan), "decoder", 64) >= 0, mask)


def test_the_traffic_matrix_has_a_row_for_each_sender():
    plan = planner.compile(small_spec(2, length=8, layout="contiguous"))
    # Rank 0 sends its keys in both passes, and gets their gradients back once.
    assert traffic_matrix(predict(compiled_of(plan), "decoder")).tolist() == [[0, 2 * 4 * 64], [4 * 64, 0]]


@pytest.mark.skipif(BROWSER is None, reason="needs chromium on PATH")
@pytest.mark.parametrize("cp", [4, 256])
def test_a_browser_draws_every_picture_and_no_labels_collide(tmp_path, cp):
    page = as_html(compiled_of(odd_plan(cp)))
    (tmp_path / "probe.html").write_text('<meta charset="utf-8">' + PROBE.format(page=html.escape(page)))
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = ["--headless", "--no-first-run", f"--user-data-dir={tmp_path / 'profile'}"]
    flags += [f"--disable-{name}" for name in quiet] + ["--virtual-time-budget=20000", "--dump-dom"]
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    dom = subprocess.check_output([BROWSER, *flags, (tmp_path / "probe.html").as_uri()], text=True, timeout=180)
    drawn = json.loads(html.unescape(re.search(r"<pre>(.*)</pre>", dom, re.DOTALL)[1]))
    assert set(drawn["pictures"]) > PICTURES
    assert min(drawn["colours"].values()) > 1
    assert drawn["colours"]["token layout"] > min(cp, 32)
    assert (drawn["odd"], drawn["clashes"]) == (0, 0)
    assert f"Alternatives for {SPELLED}" in drawn["text"]
    assert drawn["width"] <= 1200
    assert drawn["height"] < 3200
    assert len(page) < 1 << 20
