"""The manual's code runs, its commands parse and its links lead somewhere."""

import doctest
import importlib
import json
import re
import shlex
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import nbformat
import pandas as pd
import pytest
import torch
from matplotlib import pyplot
from nbclient import NotebookClient

import mfgeom as mg
from mfgeom.cli import app
from mfgeom.report.glossary import TERMS
from tests import tiny

ROOT = Path(__file__).parents[1]
PAGES = [
    page for pattern in ("*.md", "hooks/*.md", "examples/*.md", "docs/*.md") for page in sorted(ROOT.glob(pattern))
]
NOTEBOOKS = sorted(ROOT.glob("examples/*.ipynb"))
WITH_EXAMPLES = [file for file in sorted(ROOT.glob("mfgeom/**/*.py")) if ">>>" in file.read_text(encoding="utf-8")]
SMALLER = {
    "steps=50": "steps=2",
    "per_class=144": "per_class=16",
    "mg.data.prompts()": "mg.data.prompts().groupby('concept').head(6)",
    "max_new_tokens=32": "max_new_tokens=3",
    "range(40)": "range(3)",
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
        code = re.sub(r"mg.judges.classifier\(.*\)", "lambda _, replies: map(len, replies)", code)
        return re.sub(r'"(HuggingFaceTB|EleutherAI|openai-community)/[\w.-]+"', lambda _: repr(str(folder)), code)

    return rewrite


@pytest.fixture
def chat_api(monkeypatch):
    """A local stand-in that cannot rate every fourth reply. It yields the answers that it has given."""
    answers = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][0]["content"]
            answers.append("I cannot say." if len(answers) % 4 == 3 else str(len(asked) % 11))
            self.send_response_only(200 if self.headers["Authorization"] == "Bearer key" else 401)
            self.end_headers()
            self.wfile.write(json.dumps({"choices": [{"message": {"content": answers[-1]}}]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        local = {"JUDGE_URL": f"http://127.0.0.1:{server.server_port}", "no_proxy": "127.0.0.1"}
        for variable, value in (local | {"JUDGE_MODEL": "stand-in", "JUDGE_KEY": "key"}).items():
            monkeypatch.setenv(variable, value)
        yield answers
        server.shutdown()


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name)
def test_python_blocks_run(page, on_a_tiny_model, chat_api, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("mfgeom-*", "weights"))
    names = {}
    for block in blocks(page, "python"):
        exec(compile(on_a_tiny_model(block), name(page), "exec"), names)
    pyplot.close("all")
    if page.name == "free-replies.md":
        given = sorted(float(answer) for answer in chat_api if answer.isdigit())
        assert len(chat_api) == 16 and names["rated"]["rating"].to_series().dropna().sort_values().tolist() == given
    if page.name == "steering.md":
        assert names["under_hooks"] == pytest.approx(names["exported"], rel=1e-3)
        assert names["under_hooks"] != pytest.approx(names["unedited"], rel=0.1)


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


def test_the_glossary_page_says_what_reports_say():
    rows = (ROOT / "docs" / "glossary.md").read_text(encoding="utf-8").partition("|---|---|---|\n")[2]
    assert rows.splitlines() == [f"| {term} | {own['usually']} | {own['means']} |" for term, own in TERMS.items()]
