"""From a behaviour to a folder with a tested vector, its report and a steered model."""

from pathlib import Path

from mfgeom.core.errors import MfgeomError, Unsupported
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.stimuli import DEFAULT_CONCEPT
from mfgeom.core.storage.files import PathLike, cache_or_scratch
from mfgeom.hooks.edits import add
from mfgeom.models.config import HookConfig
from mfgeom.models.info import info_of
from mfgeom.models.loading.load import load_model
from mfgeom.report.folder import files_in, require_usable, staged, written
from mfgeom.report.write import Report, write
from mfgeom.steering.exporting import export_model
from mfgeom.studies.section import Section
from mfgeom.studies.steer import sections
from mfgeom.studies.steer.study import Behaviour, SteerStudy

MODEL = "model"
WITH_TRANSFORMERS = """from transformers import AutoModelForCausalLM, AutoTokenizer

model = AutoModelForCausalLM.from_pretrained("{folder}")
tokenizer = AutoTokenizer.from_pretrained("{folder}")"""
WITH_HOOKS = """import mfgeom as mg

model = mg.load_model("{name}", chat_template=True)
hooks = mg.add(mg.Vectors.load("{file}"), "concept", 1.0)  # 1.0 is the dose
print(mg.steering.generate(model, ["How was your day?"], hooks)["text"][0])"""


@in_full_precision
def run(config: HookConfig, out: PathLike, behaviour: Behaviour, *, cache: bool = True) -> tuple[Report, str]:
    """What `mfgeom steer` does. Returns the report, and the lines that load the result from `out`."""
    require_usable(out)
    if {f"{MODEL}/{name}" for name in files_in(Path(out, MODEL))} - written(Path(out)).keys():
        raise MfgeomError(f"{Path(out, MODEL)} holds files that mfgeom did not write. Choose another --out.")
    model = load_model(config)
    if not (config.uses_chat or info_of(model).tokenizer().chat_template):
        raise MfgeomError(
            f"{info_of(model).identity().model} has no chat template, so it cannot answer questions. Use a chat model."
        )
    info_of(model).config = info_of(model).config.replace(chat_template=config.chat_template or True)
    with cache_or_scratch(cache) as folder:
        study = SteerStudy(model, behaviour, folder)
        first, lead = sections.answer(study)
        parts, identity = [first, sections.layers(study), use := Section("use", "Use it")], study.info.identity()
        settings = {name: getattr(behaviour, name) for name in ("toward", "away", "kl", "samples", "tokens", "seed")}
        notes = ["The questions are mfgeom's own. They are model-written."] * (behaviour.questions is None)
        notes += behaviour.stimuli.notes if behaviour.stimuli else []
        subtitle = f"A vector was learned on {len(study.train.prompts)} prompts, "
        subtitle += f"and tested on {len(study.test.prompts)} others."
        with staged(out) as staging:
            is_exported = _export(study, use, staging)
            use.code = _loading(Path(), str(identity.model), is_exported)
            report = Report(
                f"Steering {Path(str(identity.model)).name}",
                subtitle,
                parts,
                identity.attrs() | settings,
                notes,
                lead=lead,
            )
            write(report, staging)
    refusal = "" if is_exported else f"{use.findings[0]}\n\n"
    return report, refusal + _loading(Path(out), str(config.adapter or config.model), is_exported)


def _export(study: SteerStudy, section: Section, folder: Path) -> bool:
    try:
        found = export_model(study.model, add(study.vector, DEFAULT_CONCEPT, 1.0), folder / MODEL)
    except Unsupported as reason:
        section.findings.append(str(reason))
        section.summary["exported"] = False
        return False
    section.summary = {"exported": True, **{str(name): value for name, value in found.items()}}
    section.method = "These lines run in the folder that holds this page."
    section.findings.append(
        f"The folder {MODEL}/ holds the steered model, which plain Transformers loads if peft is installed. Its "
        f"log-probabilities match those that were tested to within {float(found['error']):.0e}, except that it also "
        f"edits the start token. On a few test texts, that moves its predictions by a KL of "
        f"{float(found['start_kl']):.2g} a token, where the vector moves them by {float(found['kl']):.2g}."
    )
    return True


def _loading(out: Path, name: str, is_exported: bool) -> str:
    hooks = WITH_HOOKS.format(name=Path(name).as_posix(), file=(out / "vector.safetensors").as_posix())
    folder = (out / MODEL).as_posix()
    return (
        f"{WITH_TRANSFORMERS.format(folder=folder)}\n\n# Or at any strength, with hooks:\n{hooks}"
        if is_exported
        else hooks
    )
