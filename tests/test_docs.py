"""The docs' recipes compose, their walk-through runs, and their links lead somewhere."""

import re
import shlex
import sys
from pathlib import Path

import pytest
import yaml

import jaxlayout
from jaxlayout.cli.main import COMMANDS, main
from jaxlayout.config.compose import load_config
from jaxlayout.config.recipes import GROUPS, options
from tests.runs import ROOT, metrics

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    """Each fenced block's language, the rest of its first line, and its text."""
    return re.findall(r"^```(\w+) ?(.*)\n((?s:.*?))^```", page.read_text(), re.MULTILINE)


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(text, id=page.name)
        for page in PAGES
        for language, _, text in blocks(page)
        if language == "yaml"
    ],
)
def test_every_recipe_composes(text, tmp_path):
    (tmp_path / "recipe.yaml").write_text(text)
    config = load_config(tmp_path / "recipe.yaml")
    assert all(getattr(config, group) for group in GROUPS if group in yaml.safe_load(text))


def test_the_walk_through_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    for _, label, text in blocks(ROOT / "docs" / "your-model.md"):
        if label.startswith("title="):
            Path(label.removeprefix("title=")).write_text(text)
        for line in text.splitlines() if label == "run" else ():
            assert main(shlex.split(line, comments=True)[1:]) == 0, line
    lines = metrics("outputs/mine")
    assert lines[-1]["step"] == 100 and lines[-1]["eval_loss"] < lines[0]["loss"] / 4
    assert {array["dtype"] for array in jaxlayout.inspect("outputs/serving")["arrays"]} == {"bfloat16"}


@every_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings], anchor


def test_the_reference_lists_the_public_surface():
    text = (ROOT / "docs" / "reference.md").read_text()
    for name in [*jaxlayout.__all__, *COMMANDS, *options("recipe")]:
        assert re.search(rf"[`.]{name}\b", text), name
    assert all(getattr(jaxlayout, name) for name in jaxlayout.__all__)
