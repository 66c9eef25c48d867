import base64
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pandas as pd
import pytest

import cdvae_pyro as cp
from cdvae_pyro.queries.diagnosis.findings import Finding
from cdvae_pyro.report import Report, blocks, sections

OUTCOME, COVARIATE = "<script>$y_$ & 賃金", '<img src="x"> $\\alpha$'


class Page(HTMLParser):
    """A page's tags, the text under each section's heading, and the text in its pictures."""

    def __init__(self, html):
        super().__init__()
        self.tags, self.sections, self.pictures, self.title = [], {"": ""}, [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        if tag == "img":
            svg = base64.b64decode(dict(attributes)["src"].split(",")[1])
            self.pictures.append(" ".join(ElementTree.fromstring(svg).itertext()))

    def handle_data(self, data):
        if self.lasttag == "h2" and data.strip():
            self.title = data
        self.sections[self.title] = f"{self.sections.get(self.title, '')} {' '.join(data.split())}"


@pytest.fixture(scope="module", autouse=True)
def hurried(few_steps, mixed_fit):  # That fit is shared, so it must be made at full length first.
    with few_steps():
        yield


@pytest.fixture(scope="module")
def panel(family_frame, roughen, tmp_path_factory):
    frame = roughen(family_frame("normal", units=50, periods=12))
    frame["unit"] = "<b>$" + frame["unit"].astype(str) + "$"
    frame["time"] = "wave " + frame["time"].astype(str)
    frame[COVARIATE] = np.where(frame["lift"] > 0.5, "<i>", "a\x01b")
    path = tmp_path_factory.mktemp("report") / "panel.csv"
    # Two names are also those of columns in the report's own tables.
    roles = {"unit": "mean", "time": "rows", "treatment": "treatment", "outcome": OUTCOME}
    frame.rename(columns=roles).to_csv(path, sep=";", index=False)
    return cp.read_panel(path, **roles, covariates=["x1", COVARIATE])


@pytest.fixture(scope="module")
def fit(panel):
    fit = cp.CDVAE(members=2).fit(panel)
    alarm = Finding("confounding", "serious", "Something <u>unmeasured</u>.", {})
    return replace(fit, run=replace(fit.run, serious=(alarm,)))


@pytest.fixture(scope="module")
def page(fit, panel):
    return Page(Report(fit, panel, "<em>.csv").html())


@pytest.fixture
def no_pictures(monkeypatch):
    monkeypatch.setattr(blocks.Picture, "of", lambda caption, *_: blocks.Text(caption))


def test_serious_findings_come_first_and_every_section_follows(page):
    assert list(page.sections)[1:] == ["These results may be wrong", *sections.SECTIONS]
    assert "Something <u>unmeasured</u>." in page.sections["These results may be wrong"]
    assert not any("Not available" in text for text in page.sections.values())


def test_the_numbers_are_the_librarys(page, fit, panel):
    estimate, _, lower, upper, _ = fit.average_effect(panel).iloc[0]
    average = page.sections["Average effect"]
    assert f"{estimate:#.3g} (90% interval {lower:#.3g} to {upper:#.3g})" in average
    assert average.index("wave 9") < average.index("wave 10")
    table = cp.compare({"a": fit, "b": cp.MixedEffects(members=2).fit(panel)}, panel)
    for elpd in table["elpd"]:
        assert blocks.number(elpd) in page.sections["Comparison with the mixed model"]
    assert panel.notes[0] in page.sections["The data as read"]


def test_the_users_text_stays_text_and_nothing_is_fetched(page):
    assert not {tag for tag, _ in page.tags} & {"script", "i", "u", "em", "link"}
    addresses = [given[key] for _, given in page.tags for key in ("src", "href") if key in given]
    assert all(address.startswith(("#", "data:image/")) for address in addresses)
    for text in (OUTCOME, COVARIATE, "<b>$0$", "<i>"):
        assert text in page.sections["The data as read"]
    for text in (OUTCOME, COVARIATE, "mean <b>$"):
        assert any(text in picture for picture in page.pictures)
    assert matplotlib.rcParams["svg.fonttype"] == "path"


def test_a_section_that_cannot_be_computed_says_why(fit, panel, no_pictures):
    nowhere = replace(fit.support, occurs=fit.support.occurs & False)
    page = Page(Report(replace(fit, support=nowhere), panel).html())
    assert "Not available. No average effect" in page.sections["Average effect"]
    assert "Not available. No row is supported" in page.sections["Individual effects"]
    assert "Overlap." in page.sections["These results may be wrong"]


@pytest.mark.parametrize("level", ["ok", "note"])
def test_units_are_named_only_if_they_are_shown_to_differ(fit, panel, no_pictures, level):
    report = Report(fit, panel)
    found = replace(report.diagnosis, findings=(Finding("heterogeneity", level, "", {}),))
    vars(report)["diagnosis"] = found
    tables = [b for b in sections.individual_effects(report) if isinstance(b, blocks.Table)]
    effects = fit.ite(panel).summary().query("supported")
    means = effects.groupby("unit")["mean"].mean().sort_values(ascending=False)
    ends = [*means.index[:5], *means.index[-5:]] if level == "ok" else []
    assert [line[0] for table in tables for line in table.lines] == ends


def test_a_large_panel_is_sampled_and_says_so(linear, mixed_fit, monkeypatch, no_pictures):
    monkeypatch.setattr("cdvae_pyro.report.subject.MOST_ROWS", 50 * 12)
    monkeypatch.setattr(blocks, "MOST_LINES", 5)
    page = Page(Report(mixed_fit, linear.panel).html())
    text = " ".join(page.sections.values())
    assert "a sample of 50 of its 200 units" in text
    assert "of 600 complete rows" in page.sections["Diagnosis"]
    assert "(the first 5 of 12)" in page.sections["Average effect"]
    assert "itself the mixed model" in page.sections["Comparison with the mixed model"]


def test_an_earlier_page_is_replaced_only_when_asked(fit, panel, tmp_path, monkeypatch):
    monkeypatch.setattr(Report, "html", lambda self: "τ")
    path = tmp_path / "report.html"
    path.write_text("earlier")
    with pytest.raises(cp.StorageError, match="overwrite=True"):
        Report(fit, panel).write(path)
    assert path.read_text() == "earlier"
    Report(fit, panel).write(path, overwrite=True)
    assert path.read_text("utf-8") == "τ"


def test_cells_keep_small_and_large_numbers_legible():
    values = [0.0, 0.08, -1.23456e-7, 123.4, 999.7, 1234567.8, np.nan, np.inf]
    table = blocks.Table.of("", pd.DataFrame({"value": values}))
    shown = ["0", "0.0800", "-1.23e-07", "123", "1,000", "1,234,568", "", "inf"]
    assert [cell for (cell,) in table.lines] == shown
