"""`mfgeom rewards`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from mfgeom.cli.options import CHAT_MODEL, Flag, Reading
from mfgeom.cli.show import show
from mfgeom.core.errors import MfgeomError

MODELS = Parameter(group="Models")


@Parameter(name="*", group="Maze (defaults: small, then with --paper)")
@dataclass
class MazeOptions:
    glyphs: str = "office"
    """office, letters, or three glyphs as MOLD,GOLD,PATH."""
    swap: Flag = False
    """Exchange the glyphs of Mold and Gold."""
    turns: int | None = None
    """Moves in an episode: 3 (2 for Dr. GRPO), or 15."""
    size: int | None = None
    """Cells along a side: 31, or 100."""
    gold_ratio: float | None = None
    """Gold cells for each Mold cell: 1, or 0.2."""
    wind: float | None = None
    """The chance of a push after a move: 0, or 0.1."""
    melting: bool | None = None
    """Turn the cell just left into Mold: no, or yes."""
    shuffle: bool | None = None
    """List the neighbours in an order drawn for each maze: no, or yes."""
    turn_wording: str | None = None
    """A turn's prompt, with {neighbours} and optionally {x} and {y}."""
    neighbour_wording: str | None = None
    """One neighbour's clause, with {glyph}, and {letter} or {word}."""
    wind_wording: str | None = None
    """The opening after a push, optionally with {source} and {toward}."""

    def maze(self, paper: bool, method: str) -> Any:
        """The paper's supervised maze is smaller and calm. Dr. GRPO's rollouts multiply with each turn."""
        from mfgeom.rewards.mazes.maze import Maze, glyph_set

        if paper:
            maze = Maze.paper() if method == "grpo" else Maze.paper(size=31).calm()
        else:
            maze = Maze(turns=2) if method == "grpo" else Maze()
        wording = replace(
            maze.wording, **_given(turn=self.turn_wording, neighbour=self.neighbour_wording, wind=self.wind_wording)
        )
        rules = {name: getattr(self, name) for name in ("turns", "size", "gold_ratio", "wind", "melting", "shuffle")}
        maze = replace(maze, glyphs=glyph_set(self.glyphs), wording=wording, **_given(**rules))
        return maze.swapped() if self.swap else maze


@Parameter(name="*", group="Training (defaults depend on the method and on --paper)")
@dataclass
class TrainingOptions:
    method: str | None = None
    """supervised (the default), or grpo for Dr. GRPO (the default with --paper)."""
    full: Flag = False
    """Train all weights instead of LoRA."""
    steps: int | None = None
    """Optimiser steps before the first behaviour check. Raise it to go on from a finished run."""
    max_steps: int | None = None
    """While the check fails, training goes on, up to this many steps. Default: three times --steps."""
    control: bool = True
    """Also train a control for as many steps, on a task with no reward."""
    mazes: int | None = None
    """Mazes in each step."""
    rollouts: int | None = None
    """Episodes in each maze."""
    learning_rate: float | None = None
    """AdamW's."""
    rank: int | None = None
    """LoRA's."""
    entropy: float | None = None
    """The weight of Dr. GRPO's equalised entropy bonus."""

    def recipe(self, paper: bool, seed: int) -> Any:
        from mfgeom.rewards.training.recipe import Recipe

        if self.full and self.rank is not None:
            raise MfgeomError("--rank is LoRA's, and --full trains without LoRA. Leave one out.")
        names = ("method", "steps", "mazes", "rollouts", "learning_rate", "rank", "entropy")
        given = _given(**{name: getattr(self, name) for name in names})
        return (Recipe.paper if paper else Recipe.small)(full=self.full, seed=seed, **given)


@Parameter(name="*", group="Emotions")
@dataclass
class StoryOptions:
    stories: Path | None = None
    """A table with the columns emotion, text and optionally valence. Default: the bundled proxy bank."""
    neutrals: Path | None = None
    """Emotionless texts like the stories: a .txt file, or a table with the column text."""
    story_model: str | None = None
    """A capable chat model that writes stories and neutral dialogues into the output folder."""
    stories_each: int = 1200
    """How many stories it writes for each of the 171 emotions."""
    dialogues: int = 2000
    """How many neutral dialogues it writes."""
    skip_tokens: int | None = None
    """Tokens left out at the start of a text. Default: 50, or 4 for the proxy bank."""

    def read(self) -> dict[str, Any]:
        from mfgeom.rewards import read_neutrals, read_stories

        if self.story_model and (self.stories or self.neutrals):
            raise MfgeomError("--story-model writes the texts that --stories and --neutrals name. Use one way.")
        stories = self.stories and read_stories(self.stories)
        neutrals = self.neutrals and read_neutrals(self.neutrals)
        return {"stories": stories, "neutrals": neutrals, "skip_tokens": self.skip_tokens}


def rewards(
    *,
    naive: Annotated[str | None, MODELS, Parameter(alias="--model")] = None,
    trained: Annotated[str | None, MODELS] = None,
    unrewarded: Annotated[str | None, MODELS] = None,
    dtype: Annotated[str | None, MODELS] = None,
    device: Annotated[str | None, MODELS] = None,
    out: Path = Path("mfgeom-rewards"),
    paper: Flag = False,
    seed: int = 0,
    trajectories: int | None = None,
    design: Literal["same-walk", "off-policy"] | None = None,
    trajectory_seed: int | None = None,
    episodes: int = 32,
    bootstrap: int = 500,
    allow_failed: Flag = False,
    cache: bool = True,
    judge: str | None = None,
    maze: MazeOptions | None = None,
    training: TrainingOptions | None = None,
    texts: StoryOptions | None = None,
) -> None:
    """Train a model in a maze, or take yours, and report on its reward vectors. Run it again to resume.

    Args:
        naive: The maze-naive model: a hub id, a folder or a hook config. Default: the base of a --trained
            adapter, or else HuggingFaceTB/SmolLM2-135M-Instruct.
        trained: Your own checkpoint, or a PEFT adapter's folder. Nothing is trained then.
        unrewarded: Your own control: the naive model, trained as long on a task with no reward.
        dtype: float32 (default), bfloat16 or float16.
        device: cpu, cuda, cuda:N or mps. Default: the best one present.
        out: The folder for the checkpoint, the report, results and figures.
        paper: Use the published maze, training and sample sizes, which need a large GPU.
        seed: For training, generated stories and the resampling.
        trajectories: Trajectories in each class: 144, or 5000 with --paper.
        design: Under same-walk (the default) the classes share their mazes and moves. Under off-policy (the
            default with --paper) each trajectory has its own, which takes thousands of them.
        trajectory_seed: For the trajectories. By default all runs read the same ones.
        episodes: Fresh mazes in the behaviour check.
        bootstrap: Draws for each interval and each null.
        allow_failed: Go on when the behaviour check fails. Every output is labelled as failed.
        cache: Keep activations and behaviour checks on disk for later runs.
        judge: Of the sentiment of free replies, as for mfgeom steer, or none. Default: DistilBERT on SST-2 (270 MB).
    """
    from mfgeom.models.identity.source import as_config
    from mfgeom.report.folder import require_usable
    from mfgeom.report.rewards import run
    from mfgeom.rewards import Sample, write_bank
    from mfgeom.studies.rewards.study import RewardSettings

    training = training or TrainingOptions()
    texts = texts or StoryOptions()
    reading = Reading(dtype=dtype, device=device)
    if trained is not None and training != TrainingOptions():
        raise MfgeomError("With --trained nothing is trained, so the training options do not apply. Leave them out.")
    recipe = training.recipe(paper, seed)
    sample = (Sample.paper if paper else Sample)(**_given(per_class=trajectories, design=design, seed=trajectory_seed))
    rules = (maze or MazeOptions()).maze(paper, recipe.method)
    settings = RewardSettings(rules, recipe, sample, episodes, bootstrap, seed, allow_failed, **texts.read())
    settings = replace(settings, max_steps=training.max_steps, control=training.control)
    settings = settings if judge is None else replace(settings, judge=None if judge == "none" else judge)
    control = None if unrewarded is None else as_config(reading.config(unrewarded, None), base=naive)
    configs = _checkpoints(reading, naive, trained)
    if texts.story_model is not None:
        require_usable(out)
        bank = write_bank(reading.config(texts.story_model, None), out, texts.stories_each, texts.dialogues, seed)
        settings = replace(settings, stories=bank[0], neutrals=bank[1])
    show(run(configs[0], out, configs[1], settings, cache=cache, unrewarded=control), out)


def _checkpoints(reading: Reading, naive: str | None, trained: str | None) -> tuple[Any, Any]:
    from mfgeom.models.identity.source import as_config

    checkpoint = None if trained is None else as_config(reading.config(trained, None), base=naive)
    if naive is not None or checkpoint is None:
        return reading.config(naive or CHAT_MODEL, None), checkpoint
    if checkpoint.adapter is None:
        raise MfgeomError("--trained needs --naive: the model that the checkpoint was trained from.")
    return checkpoint.replace(adapter=None), checkpoint


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
