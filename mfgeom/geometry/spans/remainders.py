"""A family of concepts as its shared axis and what is left of each, in a form that every test of directions takes."""

from collections.abc import Sequence
from dataclasses import replace

import einops
import pandas as pd
import torch

from mfgeom.core.activations import Activations
from mfgeom.core.stimuli import COLUMNS, Stimuli
from mfgeom.probes.estimators import mean_diff
from mfgeom.probes.fitting import fit

SHARED = "shared axis"


def remainder_name(concept: str) -> str:
    return f"{concept} remainder"


def with_remainders(acts: Activations, *more: Activations) -> Activations:
    """Rows whose mean differences are each concept's, the shared axis, each remainder, and those of `more`.

    The shared axis has all the rows as one concept. A remainder has its concept's rows, with that axis removed.
    Each keeps its own labels, so each can be refitted on flipped ones.
    """
    frame = acts.stimuli.frame[COLUMNS]
    frame = frame.assign(group=frame.groupby(["concept", "group"], sort=False).ngroup())
    pooled = replace(acts, stimuli=Stimuli(frame.assign(concept=SHARED)))
    axis = fit(pooled, mean_diff, controls=0).values[:, 0].nan_to_num()
    along = einops.einsum(acts.values, axis, "layer row d, layer d -> layer row")
    values = acts.values - einops.einsum(along, axis, "layer row, layer d -> layer row d")
    rest = replace(acts, values=values, stimuli=Stimuli(frame.assign(concept=frame["concept"].map(remainder_name))))
    return _joined([acts, pooled, rest, *more])


def _joined(parts: Sequence[Activations]) -> Activations:
    frame = pd.concat([part.stimuli.frame[COLUMNS] for part in parts]).astype({"group": str})
    norms = [part.norms for part in parts if part.norms is not None]
    return replace(
        parts[0],
        values=torch.cat([part.values for part in parts], dim=1),
        stimuli=Stimuli(frame),
        norms=torch.cat(norms, dim=1) if len(norms) == len(parts) else None,
    )
