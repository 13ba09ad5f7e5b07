"""Groups of options that several commands share."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from mfgeom.core.errors import MfgeomError, require_choice

_PASSED_ON: tuple[str, ...] = ("bootstrap", "seed", "edit_layers", "edit_positions", "doses", "controls", "in_pass")
_PASSED_ON += ("false_alarms", "window")
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_PROMPT_COLUMNS = ["concept", "prompt", "continuation", "target", "positive", "negative", "item", "weight", "system"]
_PROMPT_COLUMNS += ["choices", "answer"]
_OPTIONAL = ("prompt", "concept", "group", "split", "system", "label_separator")
SEVERAL = Parameter(consume_multiple=True, negative=())
SIGNED = Parameter(allow_leading_hyphen=True)
Flag = Annotated[bool, Parameter(negative=())]


@Parameter(name="*", group="Model")
@dataclass
class Reading:
    paper: Flag = False
    """Follow the paper's protocol, with its known faults."""
    layers: Annotated[list[int] | None, SEVERAL] = None
    """Layers to read. Default: all."""
    dtype: str | None = None
    """float32 (default), bfloat16 or float16."""
    device: str | None = None
    """cpu, cuda, cuda:N or mps. Default: cuda if present, else cpu."""
    chat_template: bool | None = None
    """Put texts through the model's chat template: a prompt as the user's turn, its ending as the assistant's."""
    system: str | None = None
    """A system prompt. It turns the chat template on."""
    positions: Annotated[str | None, SIGNED] = None
    """The tokens to read: all, prompt, system, user, reasoning, response, prompt_end, first_difference, indices such
    as 1,-1 or a slice such as 2:5. Default: the response if there is one, else the text's own tokens."""
    site: str | None = None
    """resid_post (default), resid_pre, attn_out, mlp_out, or a hook point's path such as attn.hook_z."""
    clip: float | None = None
    """Cap each token's norm at this multiple of its text's median before pooling. Default: 2. 0 turns it off."""

    def config(self, model: str | None, hooks: Path | None, **more: Any) -> Any:
        """Options override the file, and `model` replaces the file's model and revision."""
        from mfgeom.models.config import HookConfig

        config = HookConfig(model=DEFAULT_MODEL) if hooks is None else HookConfig.read(hooks)
        if model is not None:
            config = HookConfig.read(model) if model.endswith(".toml") else config.replace(model=model, revision=None)
        given = {name: value for name, value in asdict(self).items() if name != "paper"} | more
        given["clip"] = False if self.clip == 0 else self.clip
        given["protocol"] = "paper" if self.paper else None
        return config.replace(**{name: value for name, value in given.items() if value is not None})


@Parameter(name="*", group="Columns of the stimuli, when their names are not the usual ones")
@dataclass
class Columns:
    text: str | None = None
    """The column of texts."""
    label: str | None = None
    """The column of labels."""
    positive_label: str | None = None
    """The label of the positive class."""
    label_separator: str | None = None
    """What joins several labels in one cell, or none to keep cells whole."""
    choices: Annotated[list[str] | None, SEVERAL] = None
    """For questions with options: the column that lists them, or one column for each."""
    answer: str | None = None
    """The column of the right option's letter, or of its index from 0."""
    positive: str | None = None
    """The column of each pair's positive text."""
    negative: str | None = None
    """The column of each pair's negative text."""
    prompt: str | None = None
    """A column to put before each text. Here and in the next four, none ignores a column of the usual name."""
    concept: str | None = None
    """The column that names each row's concept."""
    group: str | None = None
    """A column whose rows stay in one split."""
    split: str | None = None
    """The column that says train or test."""
    system_column: str | None = None
    """The column of system prompts."""
    test_share: float | None = None
    """How much to hold out if no column says. Default: a fifth, or a half where the held-out pairs are the task."""
    suffixes: Path | None = None
    """A file of suffixes to cross with each pair."""
    sheet: str | None = None
    """The sheet of a workbook."""
    encoding: str | None = None
    """For text files that are not Unicode."""
    verbatim: Flag = False
    """Keep texts exactly as written: no trimming, and no space between a prompt and its text."""

    def read(self, paths: list[Path], seed: int = 0) -> Any:
        """Several files are labelled by their names, unless they have labels of their own."""
        from mfgeom.data import read_stimuli

        named = {path.stem: path for path in paths}
        if len(named) < len(paths):
            raise MfgeomError("Two of the class files have the same name, which is their label. Rename one.")
        options = {name: value for name, value in asdict(self).items() if value is not None}
        options["system"] = options.pop("system_column", None)
        options |= {role: False for role in _OPTIONAL if options.get(role) == "none"}
        return read_stimuli(paths[0] if len(paths) == 1 else named, seed=seed, **options)


@Parameter(name="*", group="Study")
@dataclass
class StudyOptions:
    analyses: Annotated[list[str] | None, SEVERAL] = None
    """Any of geometry, slopes, corrected, power, controls, affect, estimators, transfer, taxonomy, dilemmas,
    replication, lens, fragility, causal, judgement, behaviour, components and monitor, or all.
    Default: geometry and slopes."""
    stimuli: Annotated[list[Path] | None, SEVERAL] = None
    """A CSV, TSV, xlsx, JSON, JSONL or Parquet file, or one file a class. Default: the bundled foundations."""
    bootstrap: int = 200
    """Bootstrap draws."""
    seed: int = 0
    """For the split, the resampling and the controls."""
    groups: Annotated[list[str] | None, SEVERAL] = None
    """Groups of concepts to test, as name=a,b,c name=d,e,f. Default: individualizing and binding."""
    compounds: Path | None = None
    """For dilemmas: stimuli whose concepts are named a-b."""
    replication: Path | None = None
    """For replication: the Moral Foundations Vignettes, or any second set of stimuli."""
    prompts: Path | None = None
    """What to score: prompts with continuations, or questions with two answers. Default: the bundled prompts for
    the foundations, or else the held-out questions of the stimuli."""
    prompt_columns: Annotated[list[str] | None, SEVERAL] = None
    """Other names for those columns, as prompt=question continuation=answer."""
    edit_layers: Annotated[list[int] | None, SEVERAL] = None
    """For causal, judgement, components and in-pass fragility: the layers to edit."""
    edit_positions: Annotated[str, SIGNED] = "all"
    """The tokens to edit, in the words of --positions."""
    balance: bool | None = None
    """By default, a lean toward Yes or a letter is cancelled. --balance also asks free answers as (A) and (B), and
    --no-balance changes nothing."""
    scenes: Path | None = None
    """For judgement: the Moral Foundations Vignettes, or scenes of your own. Default: the bundled scenes."""
    doses: Annotated[list[float] | None, SEVERAL] = None
    """For causal: the doses. Controls run at the first."""
    controls: int = 20
    """For causal: directions in each null. Under 19, p cannot reach 0.05."""
    in_pass: bool = True
    """For fragility: also add noise inside the forward pass, which runs the model."""
    judge: Annotated[list[str] | None, SEVERAL] = None
    """For behaviour: a classifier as MODEL:LABEL, a Yes/No question for the model, or your function as FILE.py:NAME.
    For several concepts, give each as CONCEPT=JUDGE. Default for the foundations: the model's own personas."""
    check_with: Annotated[list[str] | None, SEVERAL] = None
    """For behaviour: second judges, in the same form. For the foundations, an entailment model's name will do."""
    questions: Path | None = None
    """For behaviour: a file of prompts. Default: bundled dilemmas for the foundations, or else bundled questions."""
    negatives: Path | None = None
    """For monitor: a file of texts that must not be flagged. Default: the held-out negatives."""
    false_alarms: float | None = None
    """For monitor: their highest share, such as 0.01. Default: the lowest that there are enough negatives for."""
    window: int | None = None
    """For monitor: take the highest mean over this many tokens."""

    @property
    def chosen(self) -> list[str]:
        from mfgeom.studies import DEFAULT_ANALYSES

        implied = {
            "behaviour": self.judge or self.check_with or self.questions,
            "monitor": self.negatives or self.false_alarms or self.window,
        }
        return self.analyses or [*DEFAULT_ANALYSES, *(name for name, given in implied.items() if given)]

    def settings(self, columns: Columns) -> Any:
        from mfgeom import data
        from mfgeom.data.stimuli.unlabelled import read_texts
        from mfgeom.studies.study import Settings

        if self.stimuli is None and columns != Columns():
            raise MfgeomError("Column options describe a file of stimuli. Name it with --stimuli.")
        renamed: dict[str, Any] = _assignments(self.prompt_columns or [], "--prompt-columns")
        for role in renamed:
            require_choice("prompt column", role, _PROMPT_COLUMNS)
        if "choices" in renamed:
            renamed["choices"] = renamed["choices"].split(",")
        groups = {}
        for name, members in _assignments(self.groups or [], "--groups").items():
            groups[name] = [member.strip() for member in members.split(",")]
        second = None
        if self.replication is not None:
            read = data.read_vignettes if data.is_vignettes(self.replication) else data.read_stimuli
            second = read(self.replication)
        return Settings(
            stimuli=None if self.stimuli is None else self._stimuli(self.stimuli, columns),
            groups=groups or None,
            compounds=None if self.compounds is None else data.read_stimuli(self.compounds, seed=self.seed),
            replication=second,
            scenes=None if self.scenes is None else data.judgement(self.scenes),
            prompts=None if self.prompts is None else data.read_prompts(self.prompts, balance=False, **renamed),
            judges=_by_concept(self.judge),
            second_judges=_by_concept(self.check_with),
            questions=read_texts(self.questions, questions=True) if self.questions else None,
            negatives=read_texts(self.negatives) if self.negatives else None,
            balance="auto" if self.balance is None else self.balance,
            **{name: getattr(self, name) for name in _PASSED_ON},
        )

    def _stimuli(self, paths: list[Path], columns: Columns) -> Any:
        """A test on a fifth of the pairs has little power, so half are held out where they are the task."""
        from mfgeom import studies
        from mfgeom.studies.study import are_questions, foundations_among

        stimuli = columns.read(paths, self.seed)
        has_no_task = self.prompts is None and not foundations_among(stimuli.concepts)
        needs_one = not studies.WITH_A_TASK.isdisjoint(studies.choose(self.chosen))
        if has_no_task and needs_one and columns.test_share is None and are_questions(stimuli):
            return replace(columns, test_share=0.5).read(paths, self.seed)
        return stimuli


def model_for(provenance: Any, name: str | None) -> Any:
    """The model that a stored file was made for. Files record a hub id, but never the path of a folder."""
    from mfgeom.models.loading.load import load_model

    if name is None and ("/" not in (provenance.model or "") or " + " in provenance.model):
        raise MfgeomError(f"The file was made for {provenance.describe()}. Give its folder or config with --model.")
    return load_model(name or provenance.model, dtype=provenance.dtype or "float32")


def _by_concept(judges: list[str] | None) -> dict[str, str] | None:
    if judges is not None and len(judges) == 1 and "=" not in judges[0].split(":")[0]:
        return {"concept": judges[0]}
    return None if judges is None else _assignments(judges, "With several judges, --judge")


def _assignments(items: list[str], option: str) -> dict[str, str]:
    parts = [item.partition("=") for item in items]
    if not all(name and value for name, _, value in parts) or len({name for name, _, _ in parts}) < len(parts):
        raise MfgeomError(f"{option} takes items of the form name=value, each name once, not {' '.join(items)!r}.")
    return {name: value for name, _, value in parts}
