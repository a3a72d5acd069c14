"""Every `python` block of the manual runs, on two ranks; a `py` block is one that cannot."""

import os
import re
from pathlib import Path

import pytest
import torch
import typer.rich_utils
from typer.testing import CliRunner

import tpcomm
from scripts import reference
from tests.ranks import free_port, run_fresh
from tpcomm.cli import app

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def samples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", list(filter(samples, PAGES)), ids=lambda page: page.name)
@pytest.mark.slow
def test_samples_run(page, tmp_path):
    blocks, port = samples(page), free_port()

    def body(rank, _):
        os.chdir(tmp_path)
        os.environ.update(RANK=str(rank), WORLD_SIZE="2", CUDA_VISIBLE_DEVICES="")
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        with tpcomm.init(rendezvous=(tmp_path / "meet").as_uri()) as comm:
            names = {"__name__": "sample", "comm": comm, "torch": torch, "tpcomm": tpcomm}
            for number, block in enumerate(blocks, 1):
                exec(compile(block, f"{page.name}, block {number}", "exec"), names)

    for outcome in run_fresh(2, body, limit=240):
        assert outcome.error is None and outcome.exit_code is None, outcome.traceback


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, section in re.findall(r"\]\((?!http)([^)#\s]*)(?:#([^)]+))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if section:
            headings = re.findall(r"^#+ (.*)", linked.read_text().lower(), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_reference_is_that_of_the_docstrings():
    assert reference.PAGE.read_text() == reference.page(), "run `make reference`"


def test_every_public_docstring_explains_every_argument():
    unexplained = []
    for name, value in reference.public_names():
        assert value.__doc__, name
        for argument in (re.match(r"\W*(\w*)", each)[1] for each in reference.arguments(value)):
            explained = rf"`{argument}`|^ +(\w+, )*{argument}(, \w+)*:"
            if argument and not re.search(explained, value.__doc__, re.MULTILINE):
                unexplained.append(f"{name}({argument})")
    assert unexplained == []


def test_help_cuts_nothing_off_in_80_columns(monkeypatch):
    def pages(command, *words):
        yield CliRunner().invoke(app, [*words, "--help"]).output
        for name, inner in getattr(command, "commands", {}).items():
            yield from pages(inner, *words, name)

    monkeypatch.setattr(typer.rich_utils, "MAX_WIDTH", 80)
    lines = "".join(pages(typer.main.get_command(app))).splitlines()
    assert any("--activation-checkpointing" in line for line in lines)
    assert [line for line in lines if "…" in line] == []


def test_the_table_of_variables_has_all_of_tpcomms():
    sources = [*ROOT.glob("tpcomm/**/*.py"), *ROOT.glob("csrc/**/*.c*"), ROOT / "setup.py"]
    text = "".join(path.read_text() for path in sources)
    read = set(re.findall(r"""(?:["']|ENV\{)(TPCOMM_[A-Z_]+)["'}]""", text))
    assert read == set(
        re.findall(r"^\| `(TPCOMM_\w+)", (ROOT / "docs/environment.md").read_text(), re.M)
    )
