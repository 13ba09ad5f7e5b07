"""In-pass fragility: noise goes into the stream at one layer, and the probes are read at that layer and above.

Unlike `pooled_fragility`, the model gets to repair or amplify the noise.
"""

from collections.abc import Sequence
from functools import partial

import einops
import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, require_choice
from mfgeom.core.files import PathLike
from mfgeom.core.layers import Layers, at_depths
from mfgeom.core.limits import MAX_DRAWS, require_count
from mfgeom.core.progress import progress
from mfgeom.core.stimuli import Stimuli
from mfgeom.engine.batch import Layout, batches
from mfgeom.engine.forward import Hook, can_share, logits_at
from mfgeom.engine.resume import Replay
from mfgeom.hooks.capture import layers_to_read
from mfgeom.hooks.edits import noise
from mfgeom.hooks.pooling import Pooler
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, ModelInfo, info_of
from mfgeom.models.tokens import Encoded, encode
from mfgeom.probes.fragility import THRESHOLD, first_crossing
from mfgeom.probes.scores import bias_of
from mfgeom.steering.checkpoint import Checkpoint
from mfgeom.steering.continuations import divergence
from mfgeom.steering.plan import distinct
from mfgeom.steering.setup import attrs_of, config_for

SIGMAS = (0.1, 0.3, 1.0, 3.0, 10.0, 30.0, 100.0)


def in_pass_fragility(
    model: Model,
    dirs: Directions,
    stimuli: Stimuli,
    layers: Layers | None = None,
    sigmas: Sequence[float] = SIGMAS,
    *,
    scale: str = "rms",
    threshold: float = THRESHOLD,
    n: int = 1,
    seed: int = 0,
    config: HookConfig | None = None,
    checkpoint: PathLike | None = None,
) -> xr.Dataset:
    """Inject noise at each of `layers` (default: four depths) while reading held-out `stimuli` along `dirs`.

    Each of `n` noise seeds is run as drawn and negated. One draw alone can favour the right answers by luck, at
    every sigma; its mirror image cancels that.

    - `score` `(injection, sigma, draw, layer, row)`: each text's signed distance from its own probe's boundary.
    - `accuracy` `(injection, layer, concept, sigma)`, with the classes weighted equally; `clean_accuracy`.
    - `critical_sigma` `(injection, layer)`: where the mean accuracy over concepts crosses `threshold`,
      interpolated on the grid; `concept_sigma` for each concept. NaN below the injection and where the crossing
      is off the grid; `censored` marks those that even the largest sigma does not bring down.
    - `kl` `(injection, sigma)`: the mean divergence of the next-token distribution at each text's end.
    """
    info = info_of(model)
    config = config_for(info, dirs, config)
    if config.pooling == "none":
        raise MfgeomError('In-pass fragility reads pooled activations. Set pooling to "mean" or "last".')
    require_choice("noise scale", scale, ["raw", "rms"])
    require_count("noise seeds", n, MAX_DRAWS)
    grid = sorted(distinct(sigmas))
    if not grid or not grid[0] > 0:
        raise MfgeomError(f"Give at least one sigma, all above zero, not {grid}. The clean pass is always run.")
    dirs = dirs.select([name for name in dirs.concepts if name in stimuli.concepts] or stimuli.concepts)
    stimuli = stimuli.select(stimuli.of_concepts(*dirs.concepts))
    stimuli.require_both_classes()
    layers_to_read(info, config, dirs.layers)
    injections = layers_to_read(
        info, config, at_depths(dirs.layers, 0.1, 0.37, 0.63, 0.87) if layers is None else layers
    )
    owner = torch.tensor([dirs.concepts.index(name) for name in stimuli.frame["concept"]])
    bias, encoded = torch.from_numpy(bias_of(dirs)).float(), encode(info, stimuli.texts, config)
    results = {
        "clean": torch.full((len(dirs.layers), len(stimuli)), torch.nan),
        "score": torch.full((len(injections), len(grid), 2 * n, len(dirs.layers), len(stimuli)), torch.nan),
        "kl": torch.full((len(injections), len(grid), 2 * n, len(stimuli)), torch.nan),
    }
    attrs = {**attrs_of(info, dirs, config), "scale": scale, "threshold": threshold, "seed": seed}
    saved = Checkpoint(checkpoint, results, attrs, encoded, owner, dirs.values, bias, injections, grid)
    share = can_share(info, config)
    with progress("Noise in the pass", results["kl"].numel(), "text", int(results["kl"].isfinite().sum())) as bar:
        for rows in batches([len(item.ids) for item in encoded], info.batch_tokens(config), share):
            todo = results["kl"][..., rows].isnan().any(-1).nonzero().tolist()
            if not todo:
                continue
            texts = [encoded[row] for row in rows]
            layout = Layout.pad([item.ids for item in texts], info.device, config.start_policy == "one")
            read = partial(_read, info, config, share, texts, layout, dirs.values[:, owner[rows]], dirs.layers)
            replay = Replay(info, config, injections)
            with replay.recording():
                results["clean"][:, rows], clean = read([], 0)
            for i, j, k in todo:
                hooks = noise(grid[j], injections[i], seed + k // 2, scale=scale, mirrored=k % 2 == 1, site=config)
                with replay.from_layer(injections[i]):
                    results["score"][i, j, k][:, rows], edited = read(hooks, injections[i])
                results["kl"][i, j, k, rows] = divergence(clean, edited[None])[0].cpu()
                bar.update(len(rows))
                saved.save()
    saved.save(now=True)
    coords = {"injection": list(injections), "sigma": grid, "draw": list(range(2 * n)), "layer": list(dirs.layers)}
    raw = xr.Dataset(
        {
            "score": ([*coords, "row"], (results["score"] + bias[:, owner]).double().numpy()),
            "clean_score": (["layer", "row"], (results["clean"] + bias[:, owner]).double().numpy()),
            "kl": (["injection", "sigma"], results["kl"].double().mean((-2, -1)).numpy()),
        },
        coords,
        attrs,
    )
    return _summarise(raw, stimuli, threshold)


def _read(
    info: ModelInfo,
    config: HookConfig,
    share: bool,
    texts: list[Encoded],
    layout: Layout,
    vectors: Float[Tensor, "layer row d_model"],
    layers: tuple[int, ...],
    hooks: list[Hook],
    first: int,
) -> tuple[Float[Tensor, "layer row"], Float[Tensor, "row vocabulary"]]:
    """Each text along its own direction from layer `first` up (NaN below), and the final log-probabilities."""
    above = [index for index, layer in enumerate(layers) if layer >= first]
    pooler = Pooler(texts, config, [layers[index] for index in above])
    ends = torch.arange(len(texts), device=info.device), layout.prompt_length - 1
    logits = logits_at(info, layout, *ends, hooks + pooler.hooks, share=share, only_logits=False)
    scores = torch.full(vectors.shape[:2], torch.nan)
    if above:
        scores[above] = einops.einsum(pooler.values, vectors[above], "layer row d, layer row d -> layer row")
    return scores, logits.log_softmax(-1)


def _summarise(raw: xr.Dataset, stimuli: Stimuli, threshold: float) -> xr.Dataset:
    frame, names = stimuli.frame, list(stimuli.concepts)
    share = 0.5 / frame.groupby(["concept", "positive"])["text"].transform("size").to_numpy()
    own = frame["concept"].to_numpy()[:, None] == np.array(names)
    weights = xr.DataArray(own * share[:, None], {"concept": names}, ["row", "concept"])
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
