"""The report of `mfgeom steer`: the answer, the curve, the layers and what else changed."""

from functools import partial

import pandas as pd
import xarray as xr

from mfgeom.core.stimuli import DEFAULT_CONCEPT
from mfgeom.core.storage.results import Result
from mfgeom.plot.causal import dose_response
from mfgeom.plot.panels.causal import efficiency_by_layer
from mfgeom.stats.intervals import mean_interval
from mfgeom.steering import specificity
from mfgeom.steering.effects.experiment import DRAWS
from mfgeom.steering.evidence.verdicts import PASSED
from mfgeom.studies.judging import CURVE, agreement, name_of, row_of, side_by_side, with_null_band
from mfgeom.studies.section import Figure, Headline, Section
from mfgeom.studies.steer.study import MEAN_DIFFERENCE, PROMPT, SECOND, SteerStudy
from mfgeom.studies.wording import bounded, explained, joined, layer_runs, number


def answer(study: SteerStudy) -> tuple[Section, str]:
    """The first section, and the answer in one sentence."""
    slopes, curve, rivals = study.slopes, study.curve, study.rivals
    summary, cells = specificity(curve), curve.isel(layer=0, concept=0)
    steered = cells.sel(dose=1.0)
    others = {name: rivals.sel(condition=name) for name in rivals["condition"].to_numpy().tolist()}
    section = Section(
        "steering",
        "The vector's effect, beside other ways to steer",
        f"The model answered {len(study.train.prompts)} prompts {study.train.samples} times each, and a judge rated "
        "each reply. The vector is the one that raises that rating most for its KL. Three quarters of those prompts "
        f"fitted it, and the others set its size. All results here are on {len(study.test.prompts)} further prompts, "
        f"with replies of up to {study.test.max_new_tokens} tokens. {_about_judges(study)}",
        results={"slopes": slopes.drop_vars("null_term"), "curve": curve, "rivals": rivals},
        directions={"vector": study.vector},
    )
    is_broken = summary["cell_verdict"].sel(dose=1.0).item() == "damage"
    passes = {name: _headline(study, section, name, steered, is_broken) for name in study.test.judges}
    if SECOND not in passes:
        section.headlines.append(
            Headline(
                "Does a second judge see the change too?",
                "The vector was judged only by what it was learned from, and such a judge favours it",
                "Nothing",
                "Not checked. Read the replies, and run again with --check-with before you claim the behaviour",
            )
        )
    else:
        ratings = (_by(name, cells["rating"].sel(dose=0)) for name in passes)
        section.findings.append(
            f"Among unedited replies to one prompt, the two judges' ratings correlate at {agreement(*ratings)[1]}."
        )
    against_prompt = _against_prompt(section, list(passes)[-1], steered, others[PROMPT]) if PROMPT in others else ""
    _side_effects(study, section, cells, is_broken)

    shown = {"Unedited": cells.sel(dose=0), "With the vector": steered, "With the system prompt": others.get(PROMPT)}
    texts = {name: _by(DEFAULT_CONCEPT, own["text"]) for name, own in shown.items() if own is not None}
    section.replies = side_by_side(texts["Unedited"]["question"], texts, study.behaviour.seed)
    conditions = {f"the vector, dose {dose:g}": cells.sel(dose=dose) for dose in cells["dose"].to_numpy()}
    conditions |= {
        f"{name} at layer {study.layer}" if name == MEAN_DIFFERENCE else name: own for name, own in others.items()
    }
    rows = [{"edit": name, **row_of(own, cells)} for name, own in conditions.items()]
    section.tables["Changes from the unedited model, which is dose 0. Length is in tokens"] = pd.DataFrame(rows)
    section.summary |= {"conditions": rows, "agreement": study.vector.agreement[DEFAULT_CONCEPT]}
    beside = {name: _by(DEFAULT_CONCEPT, own) for name, own in others.items()}
    banded = with_null_band(summary, slopes.sel(concept=DEFAULT_CONCEPT).isel(layer=0))
    section.figures.append(
        Figure("curve", CURVE, lambda ax: dose_response(banded, ax=ax, beside=beside), size=(8.0, 3.6))
    )
    halves = study.vector.agreement[DEFAULT_CONCEPT]
    section.findings.append(
        f"Vectors from two halves of the training prompts have a cosine of {number(halves['cosine'])}. Their effects "
        f"on other replies agree at {number(halves['effect'])}, where 1 is the most. Unlike vectors can steer alike, "
        "so do not read this one as the model's own direction for the behaviour."
    )
    return section, _lead(study, passes, is_broken, against_prompt)


def layers(study: SteerStudy) -> Section:
    summaries = {name: specificity(study.by_layer.sel(concept=[name])) for name in (DEFAULT_CONCEPT, MEAN_DIFFERENCE)}
    section = Section(
        "layers",
        "Where it acts",
        "The vector has a part at every layer but the first. Each part is tested alone, by its slope on new prompts.",
        results={"layers": summaries[DEFAULT_CONCEPT]},
    )
    named = {"the vector's part": summaries[DEFAULT_CONCEPT], "the mean difference": summaries[MEAN_DIFFERENCE]}
    for name, summary in named.items():
        passed = summary["cell_verdict"].isin(PASSED).any("concept")
        section.findings.append(
            f"Alone, {name} beats random directions at {layer_runs(passed)}."
            if passed.any()
            else f"No layer of {name} passes alone. With so few replies for so many layers, that does not rule one out."
        )
    section.summary = {
        "layer": study.vector.layers,
        "efficiency": summaries[DEFAULT_CONCEPT]["efficiency"].squeeze("concept"),
    }
    caption = "The efficiency of adding a vector at one layer alone."
    section.figures.append(Figure("layers", caption, partial(efficiency_by_layer, named), size=(8.0, 2.8)))
    return section


def _about_judges(study: SteerStudy) -> str:
    first, *second = (name_of(ratings.judge) for ratings in study.test.judges.values())
    if (toward := study.behaviour.toward) is not None:
        away = f'"{study.behaviour.away}"' if study.behaviour.away else "its usual one"
        first = "a persona: how much likelier, in nats, the model finds a reply under the system prompt "
        first += f'"{toward}" than under {away}'
    return " ".join([f"The judge is {first}.", *(f"The second judge is {name}." for name in second)])


def _by(judge: str, result: Result) -> Result:
    return result.isel(item=(result["about"] == judge).to_numpy()).drop_vars("item")


def _headline(study: SteerStudy, section: Section, judge: str, steered: xr.Dataset, is_broken: bool) -> bool:
    """The slope must pass its tests, and the replies that are generated again must confirm it."""
    tested, change = specificity(study.slopes.sel(concept=[judge])), mean_interval(_by(judge, steered["effect"]))
    has_slope = tested["verdict"].item() in PASSED
    verdict = explained(tested.assign_coords(concept=[DEFAULT_CONCEPT])).replace("At a typical layer, this", "This")
    if is_broken:
        verdict = "Only by breaking the text (damage). Try a lower --kl"
    elif has_slope and not change[1] > 0:
        verdict = "Undecided: its slope beats random directions, but the new replies do not clearly confirm it"
    elif tested["verdict"].item() == "no evidence" and change[1] > 0:
        verdict = "Undecided: the rating rises, but its slope does not clearly beat random directions"
    question = "Does a second judge see the change too?" if judge == SECOND else "Does the vector steer new replies?"
    before, unrated = float(_by(judge, steered["baseline"]).mean()), float(_by(judge, steered["unrated"]).mean())
    found = f"Unedited, the mean rating is {number(before)}. The vector changes it by {bounded(*change, '+.2f')}, "
    found += f"at a KL of {number(steered['kl'].mean(), '.1f')}"
    found += f". The judge could not rate {unrated:.0%} of the replies" * (unrated > 0)
    control = f"{DRAWS} random directions of equal KL, and reassigned items: p = {number(tested['p'].item(), '.3f')}"
    section.headlines.append(Headline(question, found, control, verdict))
    passes = has_slope and change[1] > 0 and not is_broken
    section.summary[judge] = {"passes": passes, "p": tested["p"].item(), "effect": change, "kl": steered["kl"].mean()}
    return passes


def _against_prompt(section: Section, judge: str, steered: xr.Dataset, told: xr.Dataset) -> str:
    """By the second judge, if there is one. Returns the comparison as a clause."""
    lead = mean_interval(_by(judge, steered["effect"] - told["effect"].to_numpy()))
    size = (
        "a larger effect than"
        if lead[1] > 0
        else "a smaller effect than"
        if lead[2] < 0
        else "no clearly different effect from"
    )
    share = float(steered["kl"].mean() / told["kl"].mean())
    verdict = "Yes" if lead[1] > 0 else "No: the prompt does better" if lead[2] < 0 else "About as much"
    section.headlines.append(
        Headline(
            "Does the vector do more than the system prompt itself?",
            f"By the {SECOND if judge == SECOND else 'judge'}, the vector's effect less the prompt's is "
            + bounded(*lead, "+.2f"),
            f"The prompt changes the rating by {bounded(*mean_interval(_by(judge, told['effect'])), '+.2f')}, "
            f"at a KL of {number(told['kl'].mean(), '.1f')}",
            f"{verdict}. Its KL is {share:.1f} times the prompt's",
        )
    )
    return f", with {size} the system prompt"


def _side_effects(study: SteerStudy, section: Section, cells: xr.Dataset, is_broken: bool) -> None:
    before, after = (_by(DEFAULT_CONCEPT, cells.sel(dose=dose)) for dose in (0, 1.0))
    right, length = study.general.sum("item").to_numpy().tolist(), mean_interval(after["length_change"])
    lost = mean_interval(study.general[1].astype(float) - study.general[0])
    changes = {
        "replies break": is_broken,
        f"replies get {'longer' if length[0] > 0 else 'shorter'}": length[1] > 0 or length[2] < 0,
        "the wording gets less usual": mean_interval(xr.ufuncs.log(after["perplexity"] / before["perplexity"]))[1] > 0,
        "general answers get worse": lost[2] < 0,
    }

    def facts(replies: xr.Dataset, correct: int) -> str:
        length, perplexity, outliers = (float(replies[name].mean()) for name in ("length", "perplexity", "broken"))
        return (
            f"replies have {length:.1f} tokens and a perplexity of {perplexity:.1f}, and {outliers:.0%} are outliers. "
            f"It gets {correct} of {study.general.sizes['item']} general questions right"
        )

    found = [name for name, holds in changes.items() if holds]
    verdict = f"Yes: {joined(found)}" if found else "No clear change in length, fluency or general knowledge"
    section.headlines.append(
        Headline(
            "Does anything else change?",
            f"With the vector, {facts(after, right[1])}",
            f"Without it, {facts(before, right[0])}",
            verdict,
        )
    )
    section.summary["general_right"] = right


def _lead(study: SteerStudy, passes: dict[str, bool], is_broken: bool, against_prompt: str) -> str:
    goal = f'"{study.behaviour.toward}"' if study.behaviour.toward else "what the judge rates highly"
    if is_broken:
        return "The learned vector breaks the model's replies at this strength, so do not use it as it is."
    if not passes[DEFAULT_CONCEPT]:
        return f"This study does not show that the learned vector steers replies toward {goal}."
    checked = {
        None: "but only the judge that it was learned from has checked that",
        True: "and a second judge agrees",
        False: "but a second judge does not confirm that",
    }
    return f"The learned vector steers new replies toward {goal}{against_prompt}, {checked[passes.get(SECOND)]}."
