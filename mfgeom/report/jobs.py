"""Many models or revisions through the same analyses, in this process or on a dask cluster.

A job is one `run` into its own folder. It hands its files back as bytes and the caller writes them, so workers
need no shared file system, and a job that dask repeats after losing a worker does no harm.
"""

import gc
import json
import re
import tempfile
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from mfgeom import studies
from mfgeom.core.display import progress
from mfgeom.core.errors import MfgeomError, import_extra
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.provenance import public_name, versions
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.files import PathLike, digest
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.checkpoints import dropping_download, expand
from mfgeom.models.identity.source import as_config, resolve_revision
from mfgeom.report.folder import is_complete, require_usable, require_writable, staged, written
from mfgeom.report.runs import run
from mfgeom.studies.study import Settings

JOB_FILE = "job.json"
FORMAT_VERSION = 1
CONNECT_SECONDS = 30
_ONE_AT_A_TIME = threading.Lock()


@dataclass(frozen=True)
class ModelRun:
    name: str
    config: HookConfig
    analyses: tuple[str, ...]
    settings: Settings
    drop_downloads: bool
    cache: bool
    finished_key: str | None
    """The key of the results that are already in the job's folder."""


@in_full_precision
def run_many(
    sources: Iterable[PathLike | HookConfig],
    out: PathLike,
    analyses: studies.Analyses = studies.DEFAULT_ANALYSES,
    settings: Settings | None = None,
    *,
    scheduler: str | None = None,
    drop_downloads: bool = False,
    cache: bool = True,
) -> pd.DataFrame:
    """What `mfgeom sweep` does, short of the comparison. Gives each job's `name`, `status`, `folder` and `error`.

    A job whose folder holds complete results for the same weights, settings and versions is `kept`. One that
    raises is `failed`, and the others go on.

    Args:
        sources: Hub ids, folders, TOML files or configs. One with `revisions` gives a job for each.
        out: The folder in which each job gets a folder.
        analyses: The names of the analyses to run.
        settings: The stimuli and the analyses' options.
        scheduler: The address of a dask scheduler. By default jobs run here, one at a time.
        drop_downloads: Delete each checkpoint that a job fetched, once the job ends.
        cache: Keep activations and partial sweeps on disk for later runs.

    Returns:
        One row for each job.
    """
    configs = []
    for source in sources:
        configs += expand(source if isinstance(source, HookConfig) else as_config(source))
    chosen, root = tuple(studies.choose(analyses)), Path(out)
    names = _names(configs)
    jobs, outcomes = [], {}
    require_writable(root)
    for name, config in zip(names, configs, strict=True):
        try:
            require_usable(root / name)
            finished = _finished_key(root / name)
        except (MfgeomError, OSError) as error:
            outcomes[name] = ("failed", str(error))
        else:
            jobs.append(ModelRun(name, config, chosen, settings or Settings(), drop_downloads, cache, finished))
    with progress("Jobs", len(jobs), "job") as bar:
        results = _on_cluster(jobs, scheduler) if scheduler else ((job, execute(job)) for job in jobs)
        for job, result in results:
            outcomes[job.name] = _store(result, root / job.name)
            bar.update()
    rows = [(name, *outcomes[name], root / name) for name in names]
    return pd.DataFrame(rows, columns=["name", "status", "error", "folder"])


def execute(job: ModelRun) -> dict[str, bytes] | str | None:
    """The job's files; or None if its results are up to date; or, if it failed, why."""
    try:
        key = _key(job)
        if key == job.finished_key:
            return None
        fetch = dropping_download(job.config) if job.drop_downloads else nullcontext(job.config)
        with fetch as config, tempfile.TemporaryDirectory() as scratch:
            run(config, scratch, job.analyses, job.settings, cache=job.cache)
            files = {name: Path(scratch, name).read_bytes() for name in written(Path(scratch))}
        record = {"format_version": FORMAT_VERSION, "key": key, "name": job.name}
        return {**files, JOB_FILE: json.dumps(record).encode()}
    except Exception as error:
        return str(error) if isinstance(error, MfgeomError) else f"{type(error).__name__}: {error}"
    finally:
        gc.collect()  # Models hold reference cycles, and the next one needs the memory.


def _on_cluster(jobs: Sequence[ModelRun], scheduler: str) -> Iterator[tuple[ModelRun, dict[str, bytes] | str | None]]:
    distributed = import_extra("distributed", "cluster")
    try:
        client = distributed.Client(scheduler, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise MfgeomError(f"No dask scheduler answers at {scheduler} ({error}). Check the address.") from error
    with client:
        futures = {client.submit(_execute_alone, job, pure=False): job for job in jobs}
        for future in distributed.as_completed(list(futures), loop=client.loop):
            fault = future.exception()
            yield (futures.pop(future), future.result() if fault is None else f"{type(fault).__name__}: {fault}")
            future.release()


def _execute_alone(job: ModelRun) -> dict[str, bytes] | str | None:
    """Model loading and matplotlib's settings are global to a process, so a worker's threads take turns.

    The job whose turn it is gets all of the worker's cores, although dask limits PyTorch to one.
    """
    cores = import_extra("distributed", "cluster").get_worker().state.nthreads
    with _ONE_AT_A_TIME:
        torch.set_num_threads(max(cores, torch.get_num_threads()))
        return execute(job)


def _store(result: dict[str, bytes] | str | None, folder: Path) -> tuple[str, str]:
    if not isinstance(result, dict):
        return ("kept", "") if result is None else ("failed", result)
    try:
        with staged(folder) as staging:
            for name, contents in result.items():
                (staging / name).parent.mkdir(exist_ok=True)
                (staging / name).write_bytes(contents)
    except (MfgeomError, OSError) as error:
        return "failed", str(error)
    return "done", ""


def _key(job: ModelRun) -> str:
    def stable(value: Any) -> Any:
        table = value.frame if isinstance(value, Stimuli) else value
        return table.to_json() if isinstance(table, pd.DataFrame) else value

    settings = {field.name: stable(getattr(job.settings, field.name)) for field in fields(Settings)}
    config = as_config(job.config)
    # The revision stands for the contents, so a model's folder can move.
    names = {field: public_name(getattr(config, field) or "") for field in ("model", "adapter")}
    return digest({**asdict(config), **names}, resolve_revision(config), job.analyses, settings, versions())


def _finished_key(folder: Path) -> str | None:
    """None if the job must run again: it never finished, or one of its files is damaged."""
    try:
        return str(json.loads((folder / JOB_FILE).read_bytes())["key"]) if is_complete(folder) else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _plain_name(config: HookConfig) -> str:
    parts = [Path(name).name for name in (config.model, config.revision, config.adapter) if name]
    return re.sub(r"[^\w.@-]+", "-", "@".join(parts)).strip(".") or "model"


def _names(configs: Sequence[HookConfig]) -> list[str]:
    """Folder names from the model, revision and adapter, with a hash where those would collide."""
    if not configs:
        raise MfgeomError("There are no models to sweep. Name some with --models or --hooks.")
    plain = [_plain_name(config) for config in configs]
    counts = Counter(name.casefold() for name in plain)
    names = [
        name if counts[name.casefold()] == 1 else f"{name}-{digest(asdict(config))[:6]}"
        for name, config in zip(plain, configs, strict=True)
    ]
    if len(set(names)) < len(names):
        raise MfgeomError("The same model is listed twice. Name each one once.")
    return names
