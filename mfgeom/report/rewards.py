"""A naive model through the maze and the reward analyses, into a folder."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import xarray as xr

from mfgeom import rewards
from mfgeom.core.storage.files import PathLike, cache_or_scratch
from mfgeom.geometry.means.differences import norm_matched
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.source import as_config, resolve_device
from mfgeom.report.folder import require_usable, staged
from mfgeom.report.write import Report, write
from mfgeom.rewards.training.loop import train_until
from mfgeom.studies.rewards import ANALYSES
from mfgeom.studies.rewards.study import RewardSettings, RewardStudy, cached_behaviour
from mfgeom.studies.section import Section, run_analyses


def run(
    naive: PathLike | HookConfig,
    out: PathLike,
    trained: PathLike | HookConfig | None = None,
    settings: RewardSettings | None = None,
    *,
    cache: bool = True,
    unrewarded: PathLike | HookConfig | None = None,
) -> Report:
    """What `mfgeom rewards` does.

    Args:
        naive: The maze-naive model.
        out: The folder for the checkpoints and the report. Training goes on from any state that is there.
        trained: A finished checkpoint. Without it, one is trained until it passes the behaviour check.
        settings: The maze, the recipe and the sample sizes.
        cache: Whether activations and behaviour checks stay on disk.
        unrewarded: A finished control, trained as long on a task with no reward. By default a run that trains
            makes its own.

    Returns:
        The report that was written.
    """
    settings, config = settings or RewardSettings(), as_config(naive)
    require_usable(out)
    rewards.dialogue_for(config, settings.maze)
    control = None if unrewarded is None else as_config(unrewarded)
    if control is not None:
        rewards.require_comparable(control, config)
    with cache_or_scratch(cache) as folder:
        checkpoint, history = _train(config, out, settings, folder) if trained is None else (as_config(trained), None)
        if history is not None and control is None and settings.control:
            recipe = replace(settings.recipe, steps=history.sizes["step"]).control()
            control = rewards.train(config, Path(out) / "unrewarded", settings.maze, recipe)[0]
        study = RewardStudy(checkpoint, config, settings, folder, history, control)
        report = _report(study, *run_analyses(ANALYSES, study))
        with staged(out) as staging:
            _save_vectors(study, staging, "emotions" not in report.skipped)
            write(report, staging)
    return report


def _train(naive: HookConfig, out: PathLike, settings: RewardSettings, cache: Path) -> tuple[HookConfig, xr.Dataset]:
    def passes(checkpoint: HookConfig) -> bool:
        return bool(cached_behaviour(checkpoint, settings, cache)["passed"])

    checkpoint, history = train_until(passes, naive, out, settings.maze, settings.recipe, settings.max_steps)
    if not settings.allow_failed:
        rewards.require_trained(cached_behaviour(checkpoint, settings, cache), history.sizes["step"])
    return checkpoint, history


def _save_vectors(study: RewardStudy, folder: Path, with_emotions: bool) -> None:
    ours, naive = study.vectors.values()
    ours.directions().save(folder / "directions.safetensors")
    files = {
        "reward": ours,
        "control": norm_matched(naive, ours),
        "class_means": study.means[study.label],
        "naive_class_means": study.means["naive"],
    }
    if with_emotions:
        files["emotions"] = replace(study.emotions, values=study.emotions.values.float())
    for name, vectors in files.items():
        vectors.save(folder / "vectors" / f"{name}.safetensors")


def _report(study: RewardStudy, sections: list[Section], skipped: dict[str, str]) -> Report:
    settings = study.settings
    name = Path(str(study.configs["naive"].model)).name
    notes = []
    if not study.passed:
        notes.append(
            "The checkpoint FAILED the behaviour check, and was analysed only because of --allow-failed. "
            "Nothing here shows what learning the maze does."
        )
    if settings.stories is None:
        notes.append(
            "The emotion vectors are a proxy: three model-written sentences an emotion, with model-labelled "
            "valence, where the paper has long stories."
        )
    else:
        notes += settings.stories.notes
        if "valence" not in settings.stories.frame:
            notes.append("The valences are the bundled bank's, which are model-labelled.")
        if settings.neutrals is None:
            notes.append(
                "The neutral texts are mfgeom's own short sentences. Give ones like the stories with --neutrals."
            )
    recipe = settings.recipe
    source = "A checkpoint trained elsewhere" if study.passed else "A checkpoint from elsewhere"
    if study.history is not None:
        method = "Dr. GRPO" if recipe.method == "grpo" else "supervised"
        source = f"One run of {study.history.sizes['step']} {method} steps with seed {recipe.seed}"
    return Report(
        f"Reward vectors in {name}" if study.passed else f"{name}: a checkpoint that failed the behaviour check",
        f"{source}, {settings.maze.turns} turns an episode, {settings.sample.per_class} trajectories a class.",
        sections,
        _recorded(study),
        notes,
        skipped,
    )


def _recorded(study: RewardStudy) -> dict[str, Any]:
    settings, (ours, naive) = study.settings, (acts.provenance for acts in study.acts.values())
    control = study.readings.get("unrewarded")
    maze = asdict(settings.maze)
    wording = {f"wording_{name}": text for name, text in maze.pop("wording").items()}
    recipe = {} if study.history is None else asdict(settings.recipe) | {"steps": study.history.sizes["step"]}
    return {
        **ours.attrs(),
        "behaviour_check": "passed" if study.passed else "failed",
        "naive_model": naive.model,
        "naive_revision": naive.revision,
        "unrewarded_revision": None if control is None else control.provenance.revision,
        "device": str(resolve_device(study.configs["naive"])),
        **{f"maze_{name}": value for name, value in maze.items()},
        **wording,
        **{f"training_{name}": value for name, value in recipe.items()},
        "trajectories_a_class": settings.sample.per_class,
        "trajectory_seed": settings.sample.seed,
        "stories_hash": study.stories.data_hash,
        "story_tokens_skipped": settings.skip,
        "bootstrap": study.n,
        "seed": study.seed,
    }
