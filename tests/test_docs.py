"""The manual's snippets run, its links lead somewhere, and its reference is complete."""

import re
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import cdvae_pyro as cp
from cdvae_pyro.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def commands(page):
    lines = "".join(snippets(page, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("cdvae-pyro")]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if snippets(p, "python") or commands(p)], ids=lambda page: page.name
)
def test_every_snippet_runs(page, few_steps, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "snippet"}
    with few_steps():
        for code in snippets(page, "python"):
            exec(compile(code, page.name, "exec"), names)
        statuses = [main(words) for words in commands(page)]
    plt.close("all")
    assert statuses == [0] * len(statuses)
    assert statuses or len(names) > 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text(encoding="utf-8")):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_names_everything_public():
    reference = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in cp.__all__ if not re.search(rf"`{name}\b", reference)] == []
    assert all(getattr(cp, name) for name in cp.__all__)
