"""`mfgeom steer`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from mfgeom.cli.options import CHAT_MODEL, Columns, Reading
from mfgeom.cli.show import show

BEHAVIOUR, MODEL = Parameter(group="The behaviour: give one of toward, judge and stimuli"), Parameter(group="Model")


def steer(
    *,
    toward: Annotated[str | None, BEHAVIOUR] = None,
    away: Annotated[str | None, BEHAVIOUR] = None,
    judge: Annotated[str | None, BEHAVIOUR] = None,
    stimuli: Annotated[Path | None, BEHAVIOUR] = None,
    model: Annotated[str, MODEL] = CHAT_MODEL,
    dtype: Annotated[str | None, MODEL] = None,
    device: Annotated[str | None, MODEL] = None,
    out: Path = Path("mfgeom-steer"),
    check_with: str | None = None,
    questions: Path | None = None,
    kl: float = 2.0,
    samples: int = 6,
    tokens: int = 24,
    seed: int = 0,
    cache: bool = True,
    columns: Columns | None = None,
) -> None:
    """Learn a steering vector for a behaviour, test it on new prompts, and write a report and a steered model.

    Args:
        toward: A system prompt that asks for the behaviour, such as "You are gloomy."
        away: One that asks for the opposite, such as "You are cheerful."
        judge: A classifier as MODEL:LABEL, a Yes/No question for the model, or your function as FILE.py:NAME.
        stimuli: A file of pairs or labelled texts that show the behaviour.
        model: A chat model: a hub id, a folder or a hook config.
        dtype: float32 (default), bfloat16 or float16.
        device: cpu, cuda, cuda:N or mps. Default: cuda if present, else cpu.
        out: The folder for report.html, vector.safetensors and the steered model.
        check_with: A second judge, written as for --judge. It plays no part in learning.
        questions: A file of prompts: 60% learn, and the others test. Default: 80 bundled questions.
        kl: The strength: how far the vector moves the model, in nats over a whole reply.
        samples: Replies to each prompt that the vector is learned from.
        tokens: The most tokens in a reply.
        seed: For the split of the prompts, the sampling and the controls.
        cache: Keep each stage on disk, so that a killed run goes on.
    """
    from mfgeom.data.stimuli.unlabelled import read_texts
    from mfgeom.report.steer import run
    from mfgeom.studies.steer.study import Behaviour

    given = None if stimuli is None else (columns or Columns()).read([stimuli], seed)
    prompts = None if questions is None else read_texts(questions, questions=True)
    behaviour = Behaviour(toward, away, judge, given, check_with, prompts, kl, samples, tokens, seed)
    report, lines = run(Reading(dtype=dtype, device=device).config(model, None), out, behaviour, cache=cache)
    show(report, out)
    print(f"\n{lines}")
