"""One model through a list of analyses, into a folder."""

from pathlib import Path

from mfgeom import studies
from mfgeom.core.layers import describe
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.storage.files import PathLike, cache_or_scratch
from mfgeom.data import check_stimuli
from mfgeom.data.stimuli.keywords import is_moral
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.source import as_config, resolve_device
from mfgeom.report.folder import require_usable, staged
from mfgeom.report.write import Report, write
from mfgeom.studies.reconciling import reconciled
from mfgeom.studies.section import Section, run_analyses
from mfgeom.studies.study import Settings, Study

MOST_GATE_NOTES = 6


@in_full_precision
def run(
    source: PathLike | HookConfig,
    out: PathLike,
    analyses: studies.Analyses = studies.DEFAULT_ANALYSES,
    settings: Settings | None = None,
    *,
    cache: bool = True,
) -> Report:
    """Run analyses on one model, and write their results and the report. This is what `mfgeom run` does.

    Args:
        source: A hub id, a folder, a TOML file or a `HookConfig`.
        out: The output folder. An earlier run in it is moved aside.
        analyses: The names of the analyses to run.
        settings: The stimuli and the analyses' options. By default, the bundled foundations.
        cache: If False, nothing is read from the cache or left in it.

    Returns:
        The report that was written. Its `summary()` is what summary.json holds.
    """
    names = studies.choose(analyses)
    require_usable(out)
    with cache_or_scratch(cache) as folder:
        study = Study(as_config(source), settings or Settings(), folder)
        sections, skipped = run_analyses({name: studies.ANALYSES[name] for name in names}, study)
        report = _report(study, sections, skipped)
        with staged(out) as staging:
            study.dirs.save(staging / "directions.safetensors")
            write(report, staging)
    return report


def _report(study: Study, sections: list[Section], skipped: dict[str, str]) -> Report:
    stimuli, provenance = study.stimuli, study.dirs.provenance
    bundled = study.settings.stimuli is None
    notes = ["The stimuli are mfgeom's own minimal pairs. They are model-written, and no person has rated them."]
    if not bundled:
        gates = []
        for row in check_stimuli(stimuli).itertuples():
            if row.gate == "keywords" and not is_moral(str(row.concept)):
                continue
            about = f"{row.gate}, {row.concept}" if len(stimuli.concepts) > 1 else row.gate
            gates.append(f"Stimulus check ({about}): {row.message}")
        notes = [*stimuli.notes, *gates[:MOST_GATE_NOTES]]
        if len(gates) > MOST_GATE_NOTES:
            notes.append(f"`mfgeom stimuli` lists {len(gates) - MOST_GATE_NOTES} more findings.")
    if "prompt" in stimuli.frame and "messages" not in stimuli.frame and not study.config.uses_chat:
        notes.append("Prompts and endings were joined as plain text. For a chat model, pass --chat-template.")
    if provenance.protocol == "paper":
        notes.append(
            "This run follows the paper's protocol, with its known faults. Leave out --paper for corrected defaults."
        )
    count = len(study.concepts)
    noun = study.noun if count == 1 else f"{study.noun}s"
    settings = {
        **provenance.attrs(),
        "data_hash": stimuli.data_hash,
        "device": str(resolve_device(study.config)),
        "layers": describe(study.dirs.layers),
        "model_layers": study.cache.n_layers,
        "shown_layer": study.layer,
        "bootstrap": study.n,
        "seed": study.seed,
    }
    return Report(
        f"{'Moral foundation' if study.noun == 'foundation' else 'Concept'} directions in "
        f"{Path(str(provenance.model)).name}",
        f"{count} {noun}, {len(stimuli)} texts, {provenance.protocol} protocol.",
        sections,
        settings,
        notes,
        skipped,
        reconciled(sections),
    )
