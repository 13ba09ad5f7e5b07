import json
import runpy
import shutil
import threading
import time
from pathlib import Path

import psutil
import pytest
import xarray as xr

import mfgeom as mg
from tests import tiny

SETTINGS = mg.Settings(bootstrap=5, in_pass=False)


def summary(folder):
    return json.loads((folder / "summary.json").read_bytes())


def test_a_failed_job_loses_nothing_and_only_it_is_retried(cli, folder_of, tmp_path):
    models = [shutil.copytree(folder_of(name), tmp_path / name) for name in ("llama", "olmoe")] + [tmp_path / "late"]
    models[2].mkdir()
    command = [
        "sweep",
        "--models",
        *models,
        "--analyses",
        "geometry",
        "fragility",
        "--no-in-pass",
        "--bootstrap",
        5,
        "--out",
        tmp_path / "out",
    ]
    status, out, err = cli(*command)
    assert status == 1 and "1 of 3 jobs failed" in err and "holds no config.json" in out
    assert summary(tmp_path / "out")["models"]["model"] == ["llama", "olmoe"]
    first, second = (
        mg.Directions.load(tmp_path / "out" / name / "directions.safetensors") for name in ("llama", "olmoe")
    )
    agreement = xr.load_dataset(tmp_path / "out" / "direction_agreement.nc")["cosine"].sel(pair="llama / olmoe")
    assert agreement.values == pytest.approx((first.values * second.values).sum(-1).numpy(), abs=1e-6)
    tiny.save(models[2], "gpt2", n_layer=2)
    kept = (tmp_path / "out" / "llama" / "report.html").stat().st_mtime_ns
    status, out, _ = cli(*command)
    assert (
        status == 0
        and out.count("kept") == 2
        and (tmp_path / "out" / "llama" / "report.html").stat().st_mtime_ns == kept
    )
    curves = xr.load_dataset(tmp_path / "out" / "by_depth.nc")["mean_cosine"].sel(model="late").dropna("relative_depth")
    assert curves.values.tolist() == summary(tmp_path / "out" / "late")["geometry"]["mean_cosine"]
    assert (
        curves["relative_depth"].values.tolist() == [0, 1]
        and (tmp_path / "out" / "figures" / "fragility_by_depth.png").is_file()
    )

    tiny.save(models[2], "gpt2", seed=1, n_layer=2)
    assert mg.run_many(models, tmp_path / "out", ["geometry", "fragility"], SETTINGS)["status"].tolist() == [
        "kept",
        "kept",
        "done",
    ]
    mg.run(mg.HookConfig.paper(model=str(models[0])), tmp_path / "paper", [], SETTINGS)
    with pytest.raises(mg.MfgeomError, match="differ in protocol"):
        mg.compare([tmp_path / "paper", tmp_path / "out" / "llama"], tmp_path / "mixed")


def test_checkpoints_make_a_trajectory(cli, tmp_path):
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "train_checkpoints.py"))["main"](tmp_path, steps=16)
    status, _, err = cli(
        "sweep", "--models", *(tmp_path / f"step{n}" for n in (16, 0, 2)), "--bootstrap", 10, "--out", tmp_path / "out"
    )
    assert status == 0, err
    found = summary(tmp_path / "out")["trajectory"]
    assert found["steps"] == [0, 2, 16] and found["drift"][0] < found["drift"][1] < found["drift"][2] == pytest.approx(
        1
    )
    own = summary(tmp_path / "out" / "step2")["geometry"]["mean_cosine"]
    assert found["mean_cosine"][1] == pytest.approx(sum(own[layer] for layer in found["layers"]) / len(found["layers"]))

    (tmp_path / "out" / "earlier").mkdir()
    status, _, err = cli("compare", *(tmp_path / "out").glob("[!.]*"), "--out", tmp_path / "again")
    assert status == 0, err
    assert summary(tmp_path / "again")["trajectory"] == found

    stages = {"main": 16, "stage2-ingredient1-step10-tokens1B": 2, "stage1-step900-tokens5B": 0}
    copies = [shutil.copytree(tmp_path / "out" / f"step{n}", tmp_path / f"OLMo@{name}") for name, n in stages.items()]
    staged = mg.compare(copies, tmp_path / "stages").summary()["trajectory"]
    assert staged["checkpoints"] == ["stage1-step900", "stage2-ingredient1-step10", "main"]
    assert staged["drift"] == found["drift"] and "at stage1-step900" in staged["findings"][0]


@pytest.mark.parametrize(
    ("file", "status"), [("job.json", "done"), ("directions.safetensors", "done"), (".mfgeom-manifest.json", "failed")]
)
def test_a_damaged_file_costs_one_job(folder, tmp_path, file, status):
    models = [shutil.copytree(folder, tmp_path / name) for name in ("first", "second")]
    mg.run_many(models, tmp_path / "out", [], SETTINGS)
    (tmp_path / "out" / "first" / file).write_text("{")
    assert mg.run_many(models, tmp_path / "out", [], SETTINGS)["status"].tolist() == [status, "kept"]


def test_a_cluster_gives_the_serial_results_even_if_a_worker_is_killed(folder_of, tmp_path):
    distributed = pytest.importorskip("distributed")
    models, killed = [folder_of(name) for name in ("llama", "gpt2", "olmo2")], []
    mg.run_many(models, tmp_path / "serial", ["estimators"], SETTINGS, cache=False)
    quiet = {
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False},
    }
    with (
        distributed.LocalCluster(
            host="127.0.0.1", n_workers=2, threads_per_worker=1, memory_limit=0, **quiet
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        pids = {nanny.worker_address: nanny.pid for nanny in cluster.workers.values()}

        def kill_a_busy_worker():
            deadline = time.monotonic() + 120
            while not killed and time.monotonic() < deadline:
                for address in [address for address, tasks in client.processing().items() if tasks][:1]:
                    time.sleep(2)
                    psutil.Process(pids[address]).kill()
                    killed.append(address)
                time.sleep(0.05)

        killer = threading.Thread(target=kill_a_busy_worker)
        killer.start()
        jobs = mg.run_many(
            models, tmp_path / "cluster", ["estimators"], SETTINGS, scheduler=cluster.scheduler_address, cache=False
        )
        killer.join()
    assert killed and jobs["status"].tolist() == ["done"] * 3
    for name in jobs["name"]:
        serial, parallel = (xr.load_dataset(tmp_path / side / name / "agreement.nc") for side in ("serial", "cluster"))
        xr.testing.assert_allclose(serial, parallel, atol=1e-4)
