"""Which tokens do the reward vectors promote and suppress?"""

import itertools

import pandas as pd
import xarray as xr

from mfgeom.core.storage.results import stack
from mfgeom.geometry.cosines import mean_cosine
from mfgeom.geometry.means.selection import depth_layer
from mfgeom.hooks.lens import ENDS, lens_overlap, logit_lens
from mfgeom.rewards.vectors.layers import LENS_DEPTH
from mfgeom.studies.rewards.study import RewardStudy
from mfgeom.studies.section import Section
from mfgeom.studies.wording import number

KEPT, SHOWN = 20, 5
KINDS = {"raw": False, "scaled": True}


def analyse(study: RewardStudy) -> Section:
    layer = depth_layer(study.acts["naive"].layers, *LENS_DEPTH)
    section = Section(
        "lens",
        "The logit lens",
        f"Each vector at layer {layer} is multiplied by the naive model's unembedding: raw, as in the paper, "
        "and scaled by the final norm's gain, as the model would. Opposite vectors must promote what the "
        "other suppresses, so the overlap mostly restates their cosine. Only the tokens themselves are new "
        "evidence.",
    )
    reader = study.reader().model
    dirs = {model: vectors.select(layers=layer).directions() for model, vectors in study.vectors.items()}
    lenses = {
        model: stack("lens", {kind: logit_lens(reader, own, layer, KEPT, scaled) for kind, scaled in KINDS.items()})
        for model, own in dirs.items()
    }
    result = stack("model", lenses)
    crossed = lens_overlap(result).sel(concept="mold", other="gold", drop=True)
    ends = xr.DataArray(ENDS, {"end": ENDS})
    overlap = crossed.sel(end=ends, other_end=ends.copy(data=ENDS[::-1])).drop_vars("other_end")
    section.results["lens"] = result.assign(overlap=overlap)
    section.summary = {"layer": layer, "models": result["model"], "lenses": list(KINDS), "overlap": overlap}
    for kind in KINDS:
        ours, naive = (
            f"{' and '.join(map(number, overlap.sel(model=model, lens=kind)))} (cosine "
            f"{number(mean_cosine(own)[0], '+.2f')})"
            for model, own in dirs.items()
        )
        section.findings.append(
            f"Under the {kind} lens, Mold's {KEPT} most promoted tokens and Gold's most suppressed, and the "
            f"reverse, have Jaccard overlaps of {ours} in {study.subject}, and {naive} in the naive model."
        )
        section.tables[f"The {kind} lens at layer {layer}; \u2423 is a space"] = _tokens(result.sel(lens=kind))
    return section


def _tokens(lens: xr.Dataset) -> pd.DataFrame:
    rows = []
    for model, concept, end in itertools.product(lens["model"].to_numpy(), lens["concept"].to_numpy(), ENDS):
        tokens = lens["token"].sel(model=model, concept=concept, end=end).to_numpy()[:SHOWN].tolist()
        rows.append([model, concept, end, *map(_visible, tokens)])
    return pd.DataFrame(rows, columns=["model", "vector", "tokens", *range(1, SHOWN + 1)])


def _visible(token: str) -> str:
    return repr(token)[1:-1].replace(" ", "\u2423")
