"""The manual's code runs, its commands parse and its links lead somewhere."""

import doctest
import importlib
import re
import shlex
import shutil
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from nbclient import NotebookClient

import mfgeom as mg
from mfgeom.cli import app
from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "hooks" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
NOTEBOOKS = sorted(ROOT.glob("examples/*.ipynb"))
WITH_EXAMPLES = [file for file in sorted(ROOT.glob("mfgeom/**/*.py")) if ">>>" in file.read_text(encoding="utf-8")]
SMALLER = {
    "steps=50": "steps=2",
    "per_class=144": "per_class=16",
    "mg.data.prompts()": "mg.data.prompts().groupby('concept').head(6)",
    "import SAE": "import StandardSAE, StandardSAEConfig",
    'SAE.from_pretrained("gpt2-small-res-jb", "blocks.8.hook_resid_pre")': "StandardSAE(StandardSAEConfig(32, 64))",
    # A random model's directions are noise, which a power analysis refuses.
    "group_power(acts.train": "group_power(mg.planted(0.4, mg.data.FOUNDATIONS, layers=16, noise=0.4)[0].train",
}


def name(path):
    return path.relative_to(ROOT).as_posix()


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), flags=re.S)


def figures(cells):
    return [any("image/png" in output.get("data", {}) for output in cell.outputs) for cell in cells]


@pytest.fixture(scope="module")
def on_a_tiny_model(tmp_path_factory):
    """Rewrites code to run on a narrow model that is as deep as the one it names."""
    folder = tiny.save(tmp_path_factory.mktemp("deep"), num_hidden_layers=30, max_position_embeddings=512)

    def rewrite(code):
        for large, small in SMALLER.items():
            code = code.replace(large, small)
        return re.sub(r'"(HuggingFaceTB|EleutherAI|openai-community)/[\w.-]+"', lambda _: repr(str(folder)), code)

    return rewrite


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name)
def test_python_blocks_run(page, on_a_tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("mfgeom-*", "weights"))
    names = {}
    for block in blocks(page, "python"):
        exec(compile(on_a_tiny_model(block), name(page), "exec"), names)
    pyplot.close("all")


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=name)
def test_notebooks_are_stored_with_outputs_and_run(notebook, on_a_tiny_model, tmp_path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND")
    book = nbformat.read(notebook, 4)
    code = [cell for cell in book.cells if cell.cell_type == "code"]
    assert [cell.execution_count for cell in code] == list(range(1, len(code) + 1))
    assert all(cell.outputs and cell.outputs[-1].output_type != "error" for cell in code)
    stored = figures(code)
    for cell in code:
        cell.source = on_a_tiny_model(cell.source)
    shutil.copytree(ROOT / "examples", tmp_path / "examples", ignore=shutil.ignore_patterns("mfgeom-*", "weights"))
    NotebookClient(book, timeout=600, resources={"metadata": {"path": tmp_path / "examples"}}).execute()
    assert (
        figures(code)
        == stored
        == [len(re.findall(r"mg\.plot\.(?!tokens|generations)", cell.source)) > 0 for cell in code]
    )


@pytest.mark.parametrize("file", WITH_EXAMPLES, ids=name)
def test_docstring_examples_hold(file, folder, model, acts, dirs, tmp_path, monkeypatch):
    """Examples may use `mg`, `pd` and `torch`; a `model` and its `name`; and the foundations' `acts` and `dirs`."""
    monkeypatch.chdir(tmp_path)
    given = {"mg": mg, "pd": pd, "torch": torch, "name": str(folder), "model": model, "acts": acts, "dirs": dirs}
    module = importlib.import_module(name(file).removesuffix(".py").replace("/", "."))
    # The type checker wraps functions, which hides their examples from doctest's own finder.
    text = re.sub(r'\n *"""', "\n\n", file.read_text(encoding="utf-8"))
    result = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(text, vars(module) | given, "", None, 0))
    assert result.attempted and not result.failed


def test_commands_parse():
    lines = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("mfgeom ")]
    assert len(commands) > 10
    for command in commands:
        app.parse_args(command, exit_on_error=False)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), flags=re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], anchor


def test_the_api_page_names_everything_public():
    words = set(re.findall(r"\w+", (ROOT / "docs" / "api.md").read_text(encoding="utf-8")))
    assert {*mg.__all__, *mg.plot.__all__, *mg.steering.__all__} - words == set()
