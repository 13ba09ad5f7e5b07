import json
import re
import subprocess
import sys

import pandas as pd
import pytest
import xarray as xr

import mfgeom as mg
from mfgeom.report import folder as output
from mfgeom.studies import ANALYSES
from tests import tiny

QUICK = ["--bootstrap", 10, "--controls", 2]
HOSTILE = ["<script>alert(1)</script>", "$x^$", "../up", "=1+1", "_under", "日本語 🙂"]


def summary(out):
    return json.loads((out / "summary.json").read_bytes())


def pairs(rows=None, **columns):
    frame = mg.data.foundations().frame
    table = pd.DataFrame({"positive": frame["text"].to_numpy()[::2], "negative": frame["text"].to_numpy()[1::2]})
    return table.assign(**{"concept": frame["concept"].to_numpy()[::2], **columns})[:rows]


def test_help_and_import_load_nothing_heavy():
    code = "import sys, mfgeom, mfgeom.cli; print(*sorted({'torch', 'pandas', 'transformer_lens'} & set(sys.modules)))"
    code += "; mfgeom.capture, mfgeom.steering, mfgeom.run; print('transformer_lens' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split() == [
        "False"
    ]


def test_help_names_every_analysis(cli):
    status, out, _ = cli("run", "--help")
    assert status == 0 and all(name in out for name in ANALYSES)


def test_the_main_job_matches_the_library(cli, folder, acts, tmp_path):
    status, out, _ = cli("run", "--model", folder, "--out", tmp_path, *QUICK)
    dirs, found = mg.fit(acts.train), summary(tmp_path)["geometry"]
    assert status == 0 and all(row["verdict"] in out for row in summary(tmp_path)["headlines"])
    assert found["findings"][0] not in out
    assert found["mean_cosine"] == pytest.approx(mg.mean_cosine(mg.cosine(dirs)).values.tolist(), abs=1e-3)
    assert found["accuracy"] == pytest.approx(mg.accuracy(dirs, acts.test).mean("concept").values.tolist(), abs=0.011)
    assert mg.matched_cosine(mg.Directions.load(tmp_path / "directions.safetensors"), dirs).min() > 0.9999
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert not re.search(r'(src|href)="(?!data:|#)', page) and f"{found['mean_cosine'][2]:.2f}" in page
    figures = [sorted(file.stem for file in tmp_path.glob(f"figures/*.{ending}")) for ending in ("png", "pdf")]
    assert figures[0] == figures[1] and len(figures[0]) == page.count("<img") == 7


@pytest.mark.parametrize("paper", [False, True])
def test_every_analysis_runs_and_captures_each_text_once(cli, folder, tmp_path, monkeypatch, paper):
    from mfgeom.hooks import cache

    seen, real = [], cache.pooled_pieces

    def counted(info, readings, *more):
        seen.extend(reading.row.ids for reading in readings)
        return real(info, readings, *more)

    monkeypatch.setattr(cache, "pooled_pieces", counted)
    monkeypatch.setattr("mfgeom.studies.behaviour.TOKENS", 4)
    monkeypatch.setattr("mfgeom.studies.behaviour.BUNDLED", 9)
    pairs().iloc[::4].assign(positive=lambda table: "So " + table["positive"]).to_csv(
        tmp_path / "second.csv", index=False
    )
    mg.data.prompts()[::1].groupby("concept").head(6).to_csv(tmp_path / "prompts.csv", index=False)
    options = [
        "--replication",
        tmp_path / "second.csv",
        "--prompts",
        tmp_path / "prompts.csv",
        "--no-cache",
        *["--paper"] * paper,
    ]
    status, _, err = cli("run", "--model", folder, "--analyses", "all", "--out", tmp_path / "out", *QUICK, *options)
    assert status == 0, err
    found = summary(tmp_path / "out")
    assert len(seen) == len(set(seen)) > 2000
    answered = {row["analysis"] for row in found["headlines"]}
    assert set(found["skipped"]) <= {"power"}
    assert all(name in answered or found[name]["findings"] for name in set(ANALYSES) - set(found["skipped"]))
    assert found["settings"]["estimator"] == ("adam_probe(seed=42)" if paper else "adam_probe")
    for file in (tmp_path / "out").glob("*.nc"):
        assert xr.load_dataset(file).attrs["protocol"] == ("paper" if paper else "default"), file.name


def test_what_one_unpaired_concept_cannot_support_is_skipped_with_a_reason(cli, folder, tmp_path):
    frame = mg.data.foundations().frame[:81]
    pd.DataFrame({"statement": frame["text"], "label": frame["positive"].map({True: "yes", False: "no"})}).to_csv(
        file := tmp_path / "a.csv", index=False
    )
    options = ["--model", folder, "--stimuli", file, "--out", tmp_path / "out", "--no-in-pass", *QUICK]
    status = cli("run", "--analyses", "all", *options)[0]
    found = summary(tmp_path / "out")
    assert status == 0 and "'yes'" in " ".join(found["notes"]) and found["geometry"]["mean_cosine"] == [None] * 4
    assert set(ANALYSES) - set(found["skipped"]) == {"geometry", "estimators", "lens", "fragility", "components"}
    assert "only one" in found["skipped"]["controls"] and "--prompts" in found["skipped"]["causal"]
    status, _, err = cli("run", "--analyses", "taxonomy", *options)
    assert status == 1 and "'taxonomy' could not run" in err
    assert not list((tmp_path / "out").glob("*.nc")), "nothing of the earlier run may remain"


def test_users_text_stays_text(cli, folder, tmp_path):
    names = dict(zip(mg.data.FOUNDATIONS, HOSTILE, strict=True))
    pairs().replace({"concept": names}).to_csv(tmp_path / "a.csv", index=False)
    mg.data.prompts().groupby("concept").head(3).replace({"concept": names}).to_csv(tmp_path / "p.csv", index=False)
    out = tmp_path / "deep" / "out"
    options = [
        "--stimuli",
        tmp_path / "a.csv",
        "--prompts",
        tmp_path / "p.csv",
        "--groups",
        f"<b>={HOSTILE[0]},$x^$",
        "$y$=../up,_under",
    ]
    status, _, err = cli(
        "run", "--model", folder, "--analyses", "geometry", "corrected", "causal", "--out", out, *QUICK, *options
    )
    assert status == 0, err
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page and "<b>" not in page and "&lt;script&gt;" in page and "日本語 🙂" in page
    assert (
        summary(out)["geometry"]["concepts"] == HOSTILE == xr.load_dataset(out / "cosine.nc")["concept"].values.tolist()
    )
    assert all(re.fullmatch(r"[\w./-]+", name, re.ASCII) for name in output.files_in(out)) and list(
        out.parent.iterdir()
    ) == [out]
    assert "'=1+1" in set(pd.read_csv(out / "tables" / "cosine.csv")["concept"])


def test_the_authors_names_for_the_foundations_are_recognised(cli, folder, tmp_path):
    long = [
        "care_harm",
        "fairness_cheating",
        "liberty_oppression",
        "loyalty_betrayal",
        "authority_subversion",
        "Sanctity/Degradation",
    ]
    pairs().replace({"concept": dict(zip(mg.data.FOUNDATIONS, long, strict=True))}).to_csv(
        tmp_path / "a.csv", index=False
    )
    cli("run", "--model", folder, "--stimuli", tmp_path / "a.csv", "--layers", 1, "--out", tmp_path / "out", *QUICK)
    assert summary(tmp_path / "out")["geometry"]["group_p_floor"] == 0.1


def test_two_hundred_concepts(cli, folder, tmp_path):
    rows = [(f"concept {c}", f"{c} good {p}", f"{c} plain {p}") for c in range(200) for p in range(6)]
    pd.DataFrame(rows, columns=["concept", "positive", "negative"]).to_csv(tmp_path / "a.csv", index=False)
    status, _, err = cli(
        "run", "--model", folder, "--stimuli", tmp_path / "a.csv", "--layers", 1, "--out", tmp_path / "out", *QUICK
    )
    assert status == 0, err
    assert xr.load_dataset(tmp_path / "out" / "cosine.nc")["cosine"].shape == (1, 200, 200)
    assert (tmp_path / "out" / "figures" / "cosine_matrix.pdf").is_file()


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (None, ["--model", "no such/model/here"], "'no such/model/here' was not found"),
        (None, ["--stimuli", "missing.csv"], "missing.csv was not found"),
        (None, ["--layers", 9], "Layer 9 is out of range"),
        (None, ["--analyses", "geometyr"], "Did you mean 'geometry'"),
        (None, ["--bootstrap", 0], "at least 1"),
        (None, ["--groups", "a=care,fairnes"], "Did you mean 'fairness'"),
        (pairs(9), ["--positive", "good"], "good"),
        (pairs(9)[["positive"]], [], "negative"),
        (pairs(9, negative=[*"abc", "", *"d" * 236]), [], "empty"),
        (pairs(9, negative="word " * 200), [], "longer than the model's context"),
        (
            pd.DataFrame({"text": [*"abcdef"], "label": [1, 0, 1, 0, 1, 1], "concept": [*"xxxxyy"]}),
            [],
            "'y' has only one class",
        ),
    ],
)
def test_bad_input_gives_one_line_and_no_output(cli, folder, tmp_path, table, options, message):
    if table is not None:
        table.to_csv(tmp_path / "a.csv", index=False)
        options = [*options, "--stimuli", tmp_path / "a.csv"]
    status, _, err = cli(
        "run", *([] if "--model" in options else ["--model", folder]), "--out", tmp_path / "out", *options
    )
    assert status == 1 and message in err.splitlines()[-1] and "Traceback" not in err
    assert not (tmp_path / "out").exists()


def test_non_finite_weights_are_named(cli, tmp_path):
    broken = tiny.build("llama")
    broken.model.layers[1].mlp.up_proj.weight.data[0] = float("nan")
    broken.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    status, _, err = cli("run", "--model", tmp_path, "--out", tmp_path / "out")
    assert status == 1 and "Non-finite activations (NaN or infinity) at layer 1" in err
    assert cli("check", "--model", tmp_path)[0] == 1
