"""Runs the manual's Python snippets and `certgap` commands, on tiny data and with few draws."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from certgap.networks import lenet
from tests.oracles import dataset, linear
from tests.reporting.test_logs import LOG

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
CHEAP = {
    "fit": "--trainer.max_epochs=2",
    "test": "--evaluation.images=1 --evaluation.judge_samples=100 "
    "--evaluation.certifier=Smoothing --evaluation.certifier.samples=100",
}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


@pytest.fixture(autouse=True)
def _users_files(_isolated, mnist_root):
    shutil.copytree(mnist_root, "data")
    torch.save({"state_dict": {f"1.{key}": value for key, value in lenet().state_dict().items()}}, "checkpoint.pth.tar")
    Path("published.tsv").write_text(LOG)


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name)
def test_snippets_run(page):
    names = {"network": linear(), "test_set": dataset(100), "__name__": "snippet"}
    for block in blocks(page, "python"):
        exec(block, names)


def test_commands_run(cli):
    pages = [ROOT / "docs" / f"{name}.md" for name in ("train", "evaluate", "long-runs", "report")]
    lines = [line for page in pages for block in blocks(page, "sh") for line in block.replace("\\\n", " ").splitlines()]
    for line in lines:
        program, *arguments = shlex.split(line)
        assert program == "certgap"
        cli(*arguments, *CHEAP.get(arguments[0], "").split())
    assert Path("tables/lenet5/attacks.tex").exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor.replace("-", " ") in re.findall(
            r"^#+ (.*)", path.read_text("utf-8").lower(), re.MULTILINE
        )
