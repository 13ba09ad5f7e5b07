"""In-pass fragility: noise goes into the stream at one layer, and the probes are read at that layer and above.

Unlike `pooled_fragility`, the model gets to repair or amplify the noise.
"""

import itertools
from collections.abc import Sequence
from typing import get_args

import einops
import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, require_choice
from mfgeom.core.layers import Layers, at_depths
from mfgeom.core.limits import MAX_DRAWS, require_count
from mfgeom.core.protocol import NoiseScale
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.files import PathLike
from mfgeom.core.text.positions import Positions, as_selection, describe_selection
from mfgeom.engine.checkpoint import Checkpoint
from mfgeom.engine.forward import Pass
from mfgeom.engine.loop import Job
from mfgeom.engine.sites import layers_to_read
from mfgeom.hooks.edits import noise
from mfgeom.hooks.pooling import Pooler
from mfgeom.hooks.reading import readings_of
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, info_of, uses_model
from mfgeom.probes.fragility import THRESHOLD, first_crossing
from mfgeom.probes.scores import bias_of
from mfgeom.steering.effects.sweeps import distinct
from mfgeom.steering.scores.sequences import divergence
from mfgeom.steering.setup import at_layers, attrs_of, config_for

SIGMAS = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)


@uses_model
def in_pass_fragility(
    model: Model,
    dirs: Directions,
    stimuli: Stimuli,
    layers: Layers | None = None,
    sigmas: Sequence[float] = SIGMAS,
    *,
    positions: Positions = "all",
    scale: NoiseScale = "rms",
    threshold: float = THRESHOLD,
    n: int = 1,
    seed: int = 0,
    config: HookConfig | None = None,
    checkpoint: PathLike | None = None,
) -> xr.Dataset:
    """Inject noise into the stream, and read held-out texts along the directions at that layer and above.

    Args:
        model: From `load_model`.
        dirs: The probes.
        stimuli: Held-out texts.
        layers: Where noise goes in, one layer at a time. By default, at four depths.
        sigmas: The grid of standard deviations.
        positions: The tokens that get noise.
        scale: The sigmas' unit: `"rms"` or `"raw"`, as for `noise`.
        threshold: The accuracy at which a probe counts as broken.
        n: Noise seeds. Each is run as drawn and negated: one draw alone can favour the right answers by luck, at
            every sigma, and its mirror image cancels that.
        seed: The first of them.
        config: How to read the texts. By default, as the directions' own were read.
        checkpoint: A folder in which a killed run finds its progress.

    Returns:
        - `score` `(injection, sigma, draw, layer, row)`: each text's signed distance from its own probe's boundary.
        - `accuracy` `(injection, layer, concept, sigma)`, with the classes weighted equally; `clean_accuracy`.
        - `critical_sigma` `(injection, layer)`: where the mean accuracy over concepts crosses `threshold`,
          interpolated on the grid; `concept_sigma` for each concept. NaN below the injection and where the crossing
          is off the grid; `censored` marks those that even the largest sigma does not bring down.
        - `kl` `(injection, sigma)`: the mean divergence of the next-token distribution at each text's end.

    >>> found = mg.steering.in_pass_fragility(model, dirs.select("care"), acts.test.stimuli, [1], sigmas=[0.3, 3])
    >>> found["critical_sigma"].dims
    ('injection', 'layer')
    """
    info = info_of(model)
    config = config_for(info, dirs, config, as_fitted=True)
    if config.pooling == "none":
        raise MfgeomError('In-pass fragility reads pooled activations. Set pooling to "mean" or "last".')
    require_choice("noise scale", scale, get_args(NoiseScale))
    require_count("noise seeds", n, MAX_DRAWS)
    grid = sorted(distinct(sigmas))
    if not grid or not grid[0] > 0:
        raise MfgeomError(f"Give at least one sigma, all above zero, not {grid}. The clean pass is always run.")
    dirs = dirs.select([name for name in dirs.concepts if name in stimuli.concepts] or stimuli.concepts)
    stimuli = stimuli.select(stimuli.of_concepts(*dirs.concepts))
    stimuli.require_both_classes()
    dirs = at_layers(info, dirs, config, dirs.layers)
    injections = layers_to_read(
        info, config, at_depths(dirs.layers, 0.1, 0.37, 0.63, 0.87) if layers is None else layers
    )
    owner = torch.tensor([dirs.concepts.index(name) for name in stimuli.frame["concept"]])
    bias, (found, ids) = torch.from_numpy(bias_of(dirs)).float(), readings_of(info, stimuli, config)
    readings = [found[index] for index in ids]
    cells = list(itertools.product(injections, grid, range(2 * n)))
    conditions = [
        noise(sigma, layer, seed + draw // 2, scale=scale, mirrored=draw % 2 == 1, site=config, positions=positions)
        for layer, sigma, draw in cells
    ]
    results = {
        "clean": torch.full((len(dirs.layers), len(stimuli)), torch.nan),
        "score": torch.full((len(cells), len(dirs.layers), len(stimuli)), torch.nan),
        "kl": torch.full((len(cells), len(stimuli)), torch.nan),
    }
    attrs = {**attrs_of(info, dirs, config), "scale": scale, "threshold": threshold, "seed": seed}
    attrs["edited_positions"] = describe_selection(as_selection(positions))
    tokens = [(reading.row, reading.positions.tolist()) for reading in readings]
    inputs = attrs, config.clip_factor, tokens, owner, dirs.values, dirs.layers, cells
    saved = Checkpoint(info, checkpoint, results, *inputs)
    clean: list[Float[Tensor, "1 row vocabulary"]] = []

    def read(run: Pass) -> None:
        """Each text along its own direction, from the injection up, and the final log-probabilities."""
        rows, lowest = list(run.rows), min((cells[index][0] for index in run.conditions), default=0)
        above = [place for place, layer in enumerate(dirs.layers) if layer >= lowest]
        pooler = Pooler(run, readings, config, [dirs.layers[place] for place in above])
        logits = run.logits(torch.arange(len(run.batch)), run.batch.known("real").sum(-1) - 1, pooler.hooks)
        log_probs = einops.rearrange(logits.log_softmax(-1), "(copy row) token -> copy row token", row=len(rows))
        scores = torch.full((len(log_probs), len(dirs.layers), len(rows)), torch.nan)
        if above:
            pooled = einops.rearrange(pooler.values, "layer (copy row) d -> layer copy row d", row=len(rows))
            vectors = dirs.values[above][:, owner[rows]]
            scores[:, above] = einops.einsum(pooled, vectors, "layer copy row d, layer row d -> copy layer row")
        if not run.conditions:
            results["clean"][:, rows], clean[:] = scores[0], [log_probs]
            return
        results["score"][np.ix_(run.conditions, range(len(dirs.layers)), rows)] = scores
        results["kl"][np.ix_(run.conditions, rows)] = divergence(clean[0], log_probs).cpu()

    spans = [(reading.span[0], len(reading.row.ids)) for reading in readings]
    job = Job(
        "Noise in the pass", [reading.row for reading in readings], spans, [1] * len(readings), conditions,
        results["kl"].isnan().numpy(), precise=True,
    )  # fmt: skip
    saved.run(config, job, read)
    on_grid = "(injection sigma draw) ... -> injection sigma draw ..."
    score, kl = (einops.rearrange(results[name], on_grid, sigma=len(grid), draw=2 * n) for name in ("score", "kl"))
    coords = {"injection": list(injections), "sigma": grid, "draw": list(range(2 * n)), "layer": list(dirs.layers)}
    raw = xr.Dataset(
        {
            "score": ([*coords, "row"], (score + bias[:, owner]).double().numpy()),
            "clean_score": (["layer", "row"], (results["clean"] + bias[:, owner]).double().numpy()),
            "kl": (["injection", "sigma"], kl.double().mean((-2, -1)).numpy()),
        },
        coords,
        attrs,
    )
    return _summarise(raw, stimuli, threshold)


def _summarise(raw: xr.Dataset, stimuli: Stimuli, threshold: float) -> xr.Dataset:
    frame, names = stimuli.frame, list(stimuli.concepts)
    share = 0.5 / frame.groupby(["concept", "positive"])["text"].transform("size").to_numpy()
    own = np.equal.outer(frame["concept"].to_numpy(dtype=object), np.array(names, dtype=object))
    weights = xr.DataArray(own * einops.rearrange(share, "row -> row 1"), {"concept": names}, ["row", "concept"])
    positive = xr.DataArray(frame["positive"].to_numpy(), dims="row")

    def accuracy_of(score: xr.DataArray) -> xr.DataArray:
        measured = xr.dot(score.notnull(), weights, dim="row") > 0.999
        return xr.dot((score > 0) == positive, weights, dim="row").where(measured)

    def crossing(accuracy: xr.DataArray) -> xr.DataArray:
        return xr.apply_ufunc(
            first_crossing, accuracy, raw["sigma"], threshold, input_core_dims=[["sigma"], ["sigma"], []]
        )

    accuracy = accuracy_of(raw["score"]).mean("draw").transpose("injection", "layer", "concept", "sigma")
    overall = accuracy.mean("concept")
    return raw.assign(
        accuracy=accuracy,
        clean_accuracy=accuracy_of(raw["clean_score"]),
        critical_sigma=crossing(overall),
        concept_sigma=crossing(accuracy),
        censored=(overall >= threshold).all("sigma"),
    )
