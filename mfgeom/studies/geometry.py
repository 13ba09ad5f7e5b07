"""The main analysis: a probe for each concept at each layer, and the angles between the probes."""

import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from mfgeom import plot
from mfgeom.core.errors import Unsupported
from mfgeom.geometry.cosines import cosine, mean_cosine, off_diagonal
from mfgeom.geometry.groups import group_gap, group_test
from mfgeom.geometry.regime import regime
from mfgeom.geometry.reliability import split_half, stability
from mfgeom.geometry.spectrum import spectrum
from mfgeom.geometry.tree import clade_names, dendrogram
from mfgeom.plot.trees import MOST_SUPPORTED
from mfgeom.probes.baselines import BASELINES, baselines
from mfgeom.probes.fitting import label_flips
from mfgeom.probes.metrics import accuracy, pair_accuracy
from mfgeom.stats.intervals import binomial_interval, interval
from mfgeom.studies.section import Figure, Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import bounded, estimate, joined, number, share_of_layers, span

FLIPS = 200
LEAST_TRAINING_ACCURACY = 0.75
MEANINGS = {
    "integration": "distinct, but share a component",
    "isolation": "no more alike than directions fitted to random labels",
    "collapse": "all but identical",
    "opposition": "less alike than directions fitted to random labels",
    "undetermined": "too noisy to compare",
}


def analyse(study: Study) -> Section:
    section = Section(
        "geometry",
        "Probes and their geometry",
        f"A logistic probe separates each {study.noun}'s two classes at each layer, and its unit weight vector is "
        f"the direction. Intervals come from {study.n} resamples of the training groups, and the null from "
        f"{FLIPS} refits with labels flipped at random. Tables show layer {study.layer}, fixed in advance.",
    )
    nothing = [None] * len(study.dirs.layers)
    section.summary = {
        "layers": study.dirs.layers,
        "concepts": study.concepts,
        "mean_cosine": nothing,
        "accuracy": nothing,
    }
    halves = None
    with section.part("Split halves"):
        halves = split_half(study.train, study.estimator, seed=study.seed)
    with section.part("Cosines, dimensions and the dendrogram"):
        study.require_several()
        _angles(study, section, halves)
        _dimensions(study, section)
        _tree(study, section)
    with section.part("Held-out accuracy"):
        _accuracy(study, section)
    _stability(study, section, halves)
    with section.part("The group test"):
        study.require_several()
        _groups(study, section)
    return section


def _angles(study: Study, section: Section, halves: xr.Dataset | None) -> None:
    observed, draws = mean_cosine(study.dirs), mean_cosine(study.draws)
    null = mean_cosine(label_flips(study.train, study.estimator, FLIPS, study.seed))
    corrected = mean_cosine(study.corrected["estimate"])
    result = regime(observed, null, corrected, None if halves is None else halves["split_half"].mean("concept"))
    result = result.merge(interval(observed, draws, study.stability)[["low", "high"]])
    section.results["cosine"] = cosine(study.dirs)
    section.results["regime"] = result.assign(corrected_mean_cosine=corrected)
    section.results["geometry_draws"] = xr.Dataset(
        {"mean_cosine": draws, "null": null.rename(draw="flip"), "stability": study.stability}
    )
    section.summary |= {name: result[name] for name in ("mean_cosine", "null_mean", "regime")}
    section.summary["corrected_mean_cosine"] = corrected
    here = result.sel(layer=study.layer)
    name = str(here["regime"].item())
    section.findings += [
        f"At layer {study.layer} the {study.noun} directions show "
        f"{name if name != 'undetermined' else 'no clear regime'}: they are {MEANINGS[name]}. Their mean cosine is "
        f"{bounded(here['mean_cosine'], here['low'], here['high'])}, against a label-flip null of "
        f"{bounded(here['null_mean'], here['null_low'], here['null_high'])}. The same holds at "
        f"{share_of_layers(result['regime'] == name)}.",
        f"Sampling noise shrinks cosines. For mean-difference directions at layer {study.layer}, taking it out "
        f"moves the mean cosine from {number(mean_cosine(study.corrected['raw']).sel(layer=study.layer))} "
        f"to {number(corrected.sel(layer=study.layer))}."
        if corrected.sel(layer=study.layer).notnull()
        else f"At layer {study.layer} some mean difference cannot be told from noise, so there is no corrected cosine.",
    ]
    more = {} if halves is None else {"split-half ceiling": halves["ceiling"].mean("concept")}
    by_difference = {name: mean_cosine(study.corrected[name]) for name in ("raw", "ceiling")}

    def draw(left: Axes, right: Axes) -> None:
        plot.against_null(result, left, key="below", **more).set_title("Probes")
        curves = plot.side_by_side(
            {
                "raw": by_difference["raw"],
                "noise-corrected": corrected,
                "ceiling of the raw cosine": by_difference["ceiling"],
            }
        )
        plot.lines(curves, label="Cosine", key="below", ax=right).set_title("Mean differences")
        right.sharey(left)
        right.autoscale()

    caption = (
        "Mean cosine with its 95% interval, beside the central 95% of the null. A ceiling is how well a "
        "direction agrees with one fitted on new pairs of the same concept."
    )
    section.figures.append(Figure("mean_cosine", caption, draw, (1, 2), (8.0, 3.8)))


def _dimensions(study: Study, section: Section) -> None:
    section.results["spectrum"] = result = spectrum(cosine(study.dirs))
    section.summary |= {str(name): values for name, values in result.items()}
    resampled = xr.concat([spectrum(cosine(study.draws.select(layers=layer))) for layer in study.dirs.layers], "layer")
    section.results["geometry_draws"] = resampled.merge(section.results["geometry_draws"])
    here = result.sel(layer=study.layer)
    section.findings.append(
        f"The {len(study.concepts)} directions have a participation ratio of "
        f"{number(here['participation_ratio'], '.1f')}, and their first component holds "
        f"{number(here['pc1_share'], '.0%')} of the variance. The paper's centred effective dimension is "
        f"{number(here['effective_dim'], '.0f')}, but centring hides collapse."
    )
    curves = {"effective, centred": "effective_dim", "effective, uncentred": "effective_dim_uncentred"}
    curves["participation ratio"] = "participation_ratio"

    def draw(left: Axes, right: Axes) -> None:
        dims = plot.side_by_side({label: result[name] for label, name in curves.items()})
        plot.lines(dims, label="Dimensions", key="below", ax=left).set_ylim(bottom=0)
        shares = plot.side_by_side({"observed": result["pc1_share"], "implied by mean cosine": result["pc1_bound"]})
        plot.lines(shares, label="First component's share", key="below", ax=right).set_ylim(0, 1)

    section.figures.append(Figure("dimensions", "How many dimensions the directions span.", draw, (1, 2), (7.2, 3.2)))


def _tree(study: Study, section: Section) -> None:
    cosines = cosine(study.dirs.select(layers=study.layer)).isel(layer=0)
    draws = cosine(study.draws.select(layers=study.layer)).isel(layer=0)
    section.results["dendrogram"] = tree = dendrogram(cosines, draws, paper=study.paper)
    if len(study.concepts) > 2:
        section.findings.append(
            f"Cosines between {study.noun}s run from {span(off_diagonal(cosines))}. The closest two are "
            f"{joined(clade_names(tree)[0])}, which form a clade in {number(tree['support'][0], '.0%')} of resamples."
        )
    support = " with the share of resamples that hold each clade" if len(study.concepts) <= MOST_SUPPORTED else ""
    caption = f"Cosines at layer {study.layer}, and their Ward tree{support}."
    section.figures.append(
        Figure(
            "cosine_matrix",
            caption,
            lambda left, right: (plot.cosine_matrix(cosines, left), plot.dendrogram(tree, right)),
            (1, 2),
            (8.0, 3.4) if len(study.concepts) <= 12 else (10.0, 5.0),
        )
    )


def _accuracy(study: Study, section: Section) -> None:
    score = accuracy(study.dirs, study.test)
    result = binomial_interval(score).assign(
        accuracy=score, baseline_accuracy=baselines(study.stimuli.train, study.stimuli.test)
    )
    with section.part("Pair accuracy"):
        result["pair_accuracy"] = pair_accuracy(study.dirs, study.test).rename(n="n_pairs")
    section.results["accuracy"] = result
    section.summary["accuracy"] = score.mean("concept")
    here, simple = result.sel(layer=study.layer), result["baseline_accuracy"].mean("concept")
    section.findings.append(
        f"At layer {study.layer}, probes classify {number(here['accuracy'].mean(), '.0%')} of the "
        f"{int(score['n'].sum())} held-out texts correctly ({span(score.mean('concept'), '.0%')} across layers). "
        f"Without the model, a bag of words gets {number(simple.sel(baseline='bag of words'), '.0%')} and text length "
        f"{number(simple.sel(baseline='length'), '.0%')}."
    )
    unfit = (accuracy(study.dirs, study.train) < LEAST_TRAINING_ACCURACY).any("concept")
    if unfit.any():
        section.findings.append(
            f"At {share_of_layers(unfit)} ({joined(unfit['layer'][unfit].to_numpy())}), some probe gets under "
            f"{LEAST_TRAINING_ACCURACY:.0%} of its own training texts right. Its 50 steps have not converged there, so "
            "prefer the mean-difference figures."
        )
    rows = [here.sel(concept=name) for name in study.dirs.concepts]
    table = {
        study.noun: study.dirs.concepts,
        "test rows": score["n"],
        "accuracy [95% exact]": [bounded(row["accuracy"], row["low"], row["high"]) for row in rows],
        **({"pair accuracy": here["pair_accuracy"]} if "pair_accuracy" in here else {}),
        **{name: result["baseline_accuracy"].sel(baseline=name) for name in BASELINES},
    }
    section.tables[f"Held-out accuracy at layer {study.layer}, beside baselines that need no model"] = pd.DataFrame(
        table
    )
    words = float(simple.sel(baseline="bag of words"))
    caption = "Held-out accuracy. The dotted line is the bag-of-words baseline."
    section.figures.append(Figure("accuracy", caption, lambda ax: plot.lines(score, reference=words, ax=ax)))


def _stability(study: Study, section: Section, halves: xr.Dataset | None) -> None:
    stable = stability(study.draws, study.dirs, absolute=study.paper)
    section.results["stability"] = (
        xr.Dataset({"stability": stable}) if halves is None else halves.assign(stability=stable)
    )
    section.summary["stability"] = stable.mean("concept")
    sentence = (
        f"A resampled probe has a cosine of {span(stable.sel(layer=study.layer))} with the full one at layer "
        f"{study.layer}."
    )
    if halves is None:
        section.findings.append(sentence)
        return
    section.findings.append(
        f"{sentence} Resamples overlap, so that flatters: probes on disjoint halves agree at "
        f"{span(halves['split_half'].sel(layer=study.layer))}."
    )

    def draw(left: Axes, right: Axes) -> None:
        plot.lines(stable, label="Cosine, resample with full fit", key=None, ax=left)
        plot.lines(halves["split_half"], label="Cosine, half with other half", ax=right).sharey(left)
        left.set_ylim(min(0, float(halves["split_half"].min())), 1)

    section.figures.append(
        Figure("stability", "Bootstrap stability and split-half agreement.", draw, (1, 2), (8.0, 3.0))
    )


def _groups(study: Study, section: Section) -> None:
    groups = study.groups
    result = group_test(cosine(study.dirs), groups, seed=study.seed)
    by_layer = [group_gap(cosine(study.draws.select(layers=layer)), groups) for layer in study.dirs.layers]
    bounds = interval(result["statistic"], xr.concat(by_layer, "layer"), study.stability)
    section.results["group_test"] = result = result.merge(bounds[["low", "high"]])
    section.summary |= {
        "group_statistic": result["statistic"],
        "group_p": result["p"],
        "group_p_floor": result["p_floor"][0],
    }
    here, floor = result.sel(layer=study.layer), float(result["p_floor"][0])
    if here["statistic"].isnull():
        raise Unsupported(f"Some direction is missing at layer {study.layer}.")
    caveat = " so it can never reach 0.05;" if floor > 0.05 else ""
    section.findings.append(
        f"For the groups {joined(groups)}, cosines within groups minus cosines between them come to "
        f"{estimate(bounds.sel(layer=study.layer), '+.3f')} at layer {study.layer} (p = {number(here['p'], '.3g')}). "
        f"The {result.attrs['method']} test has a floor of {floor:.2g},{caveat} it is at that floor at "
        f"{share_of_layers(result['p'] <= floor + 1e-9)}."
    )
    caption = "Within-group minus between-group cosine, with its 95% interval over pairs, and the permutation p-value."

    def draw(left: Axes, right: Axes) -> None:
        plot.lines(
            result["statistic"],
            low=result["low"],
            high=result["high"],
            label="Within minus between",
            reference=0,
            ax=left,
        )
        plot.lines(result["p"], label="p (dotted: its floor)", reference=floor, ax=right).set_ylim(0, 1.03)

    section.figures.append(Figure("group_test", caption, draw, (1, 2), (7.2, 2.7)))
