import base64
from collections import defaultdict
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest

import kernwright
from kernwright.store.database import Database
from kernwright.store.entries import StoredCeilings
from tests.examples import GPU
from tests.records import add_trial, add_winner, attached, chosen, custom_layer, layer, run  # noqa: F401


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = defaultdict(list), ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags[tag].append(dict(attrs))

    def handle_data(self, data):
        self.text += data

    def charts(self):
        """The words in each chart."""
        images = (
            base64.b64decode(image["src"].removeprefix("data:image/svg+xml;base64,")) for image in self.tags["img"]
        )
        return [{text.text for text in ElementTree.fromstring(image).iterfind(".//{*}text")} for image in images]


@pytest.fixture
def report(tmp_path):
    def write(*options):
        run("report", "-o", tmp_path / "report.html", *options)
        return Page(tmp_path / "report.html")

    return write


def test_the_page_has_every_part_and_needs_no_other_file(report):
    add_trial(layer(), 2.5e-5, vector_width=1, local_size=0)
    add_trial(layer(), status="wrong", reason="off by one", vector_width=2)
    add_winner(layer(), vector_width=4, local_size=32)
    with Database().writing() as tables:
        tables.put_ceilings(StoredCeilings(GPU.key, GPU.driver, 1e10, 1e12, 5.0))
    page = report()
    limits, search = page.charts()
    assert {"Roofline (peak: 1.00 TFLOP/s)", "lrn"} <= limits
    assert {"local_size", "vector_width", "driver's", "32", "1.00", "2.50", "Search progress", "failed"} <= search
    assert all(text in page.text for text in ("4.00x", "33%", "off by one", *chosen(layer()).plan.sources.values()))
    assert [link["href"] for link in page.tags["a"]] == [f"#{section['id']}" for section in page.tags["section"]]
    assert not page.tags.keys() & {"script", "link", "iframe"}


def test_a_custom_operator_is_shown_from_the_database_and_its_text_stays_text(report):
    hostile = "</pre><script>$\\bad$"
    problem, device = custom_layer(words=("a", hostile)), replace(GPU, name="<script>\x01")
    add_trial(problem, 2e-5, device)
    add_winner(problem, device=device, edits={"default_seconds": None}, word=hostile)
    page = report()
    assert "script" not in page.tags
    assert all(text in page.text for text in (f"// {hostile}", "not measured", "the default failed"))
    assert {"word", hostile} <= page.charts()[1]


def test_details_go_to_the_slowest_layers(report):
    add_winner(layer(), 1e-5)
    slow = kernwright.describe(kernwright.ops.reorg, kernwright.TensorSpec((1, 8, 8, 8)), stride=2)
    add_winner(slow, 2e-5)
    page = report("--details", 1)
    assert (page.text.count(slow.config_id), page.text.count(layer().config_id)) == (2, 1)
    assert layer().config_id not in report("reorg", "--details", 0).text


def test_an_empty_database_gives_a_page_that_says_so(report):
    assert "no tuning record yet" in report().text
