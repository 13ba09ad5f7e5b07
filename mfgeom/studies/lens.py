"""Which tokens does each direction point at?"""

import pandas as pd

from mfgeom.core.errors import Unsupported
from mfgeom.core.layers import at_depths
from mfgeom.core.storage.results import stack
from mfgeom.hooks.lens import lens_overlap, logit_lens
from mfgeom.probes.estimators import mean_diff
from mfgeom.probes.fitting import fit
from mfgeom.studies.section import Section
from mfgeom.studies.study import Study
from mfgeom.studies.wording import joined, number

TOKENS, SHOWN = 20, 6


def analyse(study: Study) -> Section:
    (layer,) = at_depths(study.acts.layers, 5 / 6)
    dirs = fit(study.train.at(layer), mean_diff, controls=0)
    if not dirs.values.isfinite().all():
        raise Unsupported(f"Some concept's classes do not differ at layer {layer}, so it has no direction to read.")
    section = Section(
        "lens",
        "Logit lens",
        f"Each mean-difference direction at layer {layer} is multiplied by the unembedding: raw, and after the final "
        "norm's gain (scaled). The lens skips every later block, so it describes a direction and shows no causal role.",
    )
    kinds = {"raw": False, "scaled": True} if study.config.module is None else {"raw": False}
    lenses = {name: logit_lens(study.cache.model, dirs, layer, TOKENS, scaled) for name, scaled in kinds.items()}
    section.results["lens"] = stack("lens", lenses)
    for name, lens in lenses.items():
        tokens = lens["token"].isel(rank=slice(SHOWN))
        columns = {
            end: [", ".join(map(repr, row)) for row in tokens.sel(end=end).to_numpy().tolist()]
            for end in ("promoted", "suppressed")
        }
        section.tables[f"The {name} lens at layer {layer}"] = pd.DataFrame({study.noun: dirs.concepts, **columns})
    promoted = lens["token"].sel(end="promoted")
    section.summary = {"layer": layer, "concepts": dirs.concepts, "promoted": promoted}
    tops = (
        f"{token!r} for {concept}"
        for concept, token in zip(dirs.concepts, promoted.to_numpy()[:, 0].tolist(), strict=True)
    )
    section.findings.append(f"In the {name} lens, the most promoted token is {joined(tops)}.")
    if len(dirs.concepts) > 1:
        overlap = lens_overlap(lens).sel(end="promoted", other_end="promoted")
        shared = overlap.where(overlap["concept"] != overlap["other"]).mean()
        section.findings.append(
            f"Two {study.noun}s' top {TOKENS} tokens have a mean Jaccard overlap of {number(shared)}."
        )
    return section
