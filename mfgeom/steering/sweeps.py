"""`sweep`: what editing each direction does to each continuation.

1. Run each batch of prompts once, unedited, and keep the stream at every edited layer.
2. Stack conditions (a direction at a dose) along the batch axis, up to the token budget.
3. Resume from the edited layer, and unembed only the scored positions.
4. Keep every continuation's effect; `specificity` reduces them.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from mfgeom.core.directions import Directions
from mfgeom.core.errors import MfgeomError, listing, require_choice
from mfgeom.core.files import PathLike
from mfgeom.core.layers import Layers, at_depths
from mfgeom.core.limits import MAX_DRAWS, require_count
from mfgeom.core.progress import progress
from mfgeom.core.tensors import chunks
from mfgeom.data import as_prompts
from mfgeom.engine.forward import can_share, logits_at
from mfgeom.engine.resume import Replay
from mfgeom.hooks.capture import layers_to_read
from mfgeom.hooks.edit import Edit
from mfgeom.hooks.edits import require_finite
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, ModelInfo, info_of
from mfgeom.probes.fitting import CONTROLS
from mfgeom.steering.checkpoint import Checkpoint
from mfgeom.steering.continuations import ScoringBatch, divergence, log_probabilities, scoring_batches, tokenize
from mfgeom.steering.effects import as_dataset
from mfgeom.steering.plan import Plan, distinct, with_controls
from mfgeom.steering.setup import attrs_of, config_for

DEFAULT_DOSES = (0.1, 0.2)


def sweep(
    model: Model,
    dirs: Directions,
    prompts: pd.DataFrame,
    edit: str = "add",
    layers: Layers | None = None,
    doses: Any = None,
    scale: str = "relative",
    controls: int = CONTROLS,
    config: HookConfig | None = None,
    *,
    control_doses: Sequence[float] | None = None,
    to: str = "zero",
    seed: int = 0,
    checkpoint: PathLike | None = None,
) -> xr.Dataset:
    """Add or ablate each concept's direction, one layer at a time (default: the middle one), and score prompts.

    Gives `effect`, the change in each continuation's log-probability, over `(layer, concept[, dose], row)`, and
    `kl`, the divergence of the next-token distribution from the unedited one, over `prompt`. `null_effect` and
    `null_kl` hold the same for `controls` random directions and as many refitted on flipped labels (those that
    `fit` left in `dirs.controls`). Controls are most of the cost; `control_doses` keeps them to some doses.

    With a `checkpoint` folder, a killed sweep goes on where it stopped. It cannot see hooks of your own, so
    give each such condition its own folder.
    """
    info = info_of(model)
    config = config_for(info, dirs, config)
    dirs = dirs.select(layers=layers_to_read(info, config, at_depths(dirs.layers, 0.5) if layers is None else layers))
    dirs.require_finite()
    prompts = as_prompts(prompts)
    if not prompts["concept"].isin(dirs.concepts).any():
        raise MfgeomError(
            f"There are no prompts for any of the concepts {listing(dirs.concepts)}: the prompts are about "
            f"{listing(prompts['concept'].unique())}. Give prompts whose `concept` matches a direction."
        )
    plan = _plan(dirs, edit, doses, scale, controls, control_doses, to, seed)
    scored = tokenize(info, prompts, config)
    shape = (len(dirs.layers), plan.vectors.shape[1], len(plan.doses), len(prompts))
    results = {name: torch.full(shape, torch.nan) for name in ("effect", "kl")}
    results["baseline"] = torch.full((len(prompts),), torch.nan)
    attrs = attrs_of(info, dirs, config) | {"edit": edit} | ({"scale": scale} if edit == "add" else {"to": to})
    inputs = (attrs, scored, dirs.layers, plan.vectors, dirs.norms, dirs.centre, plan.doses, plan.control_doses)
    saved = Checkpoint(checkpoint, results, *inputs)
    total = sum(len(plan.conditions(index)) for index in range(len(dirs.layers))) * len(prompts)
    with progress(f"Sweep ({edit})", total, "score", initial=int(results["effect"].isfinite().sum())) as bar:
        for batch in scoring_batches(info, scored, config, can_share(info, config)):
            for count in _score(info, config, plan, batch, results):
                bar.update(count)
                saved.save()
    saved.save(now=True)
    return as_dataset(plan, prompts, results).assign_attrs(attrs, seed=seed)


def _plan(
    dirs: Directions, edit: str, doses: Any, scale: str, controls: int, control_doses: Any, to: str, seed: int
) -> Plan:
    require_choice("edit", edit, ["add", "ablate"])
    require_choice("dose scale", scale, ["relative", "raw"])
    require_choice("target of ablation", to, ["zero", "mean"])
    if controls:
        require_count("controls", controls, MAX_DRAWS)
    chosen = (1.0,) if edit == "ablate" else distinct(DEFAULT_DOSES if doses is None else doses)
    if not chosen:
        raise MfgeomError("The list of doses is empty. Give at least one.")
    for dose in chosen:
        require_finite("dose", dose)
    tested = chosen if control_doses is None or edit == "ablate" else distinct(control_doses)
    for dose in tested:
        require_choice("control dose", dose, chosen)
    return Plan(dirs, with_controls(dirs, controls, seed), controls, edit, chosen, tested, scale, to)


def _score(
    info: ModelInfo, config: HookConfig, plan: Plan, batch: ScoringBatch, results: dict[str, Tensor]
) -> Iterator[int]:
    """Fill in whatever `results` still lacks for this batch, yielding the number of scores after each pass."""
    rows = np.array(batch.rows)
    missing = results["effect"][..., rows].isnan().any(-1).numpy()
    todo = [plan.conditions(index) for index in range(len(plan.dirs.layers))]
    todo = [conditions[missing[index][tuple(conditions.T)]] for index, conditions in enumerate(todo)]
    if not any(map(len, todo)):
        return
    share, replay = can_share(info, config), Replay(info, config, plan.dirs.layers)
    with replay.recording():
        # The last layer's stream is recorded only where it is scored, which is all that a replay reads.
        clean = log_probabilities(logits_at(info, batch.layout, *batch.repeated_sites(1), share=share), 1)
    baseline = batch.totals(clean)
    results["baseline"][rows] = baseline[0].cpu()
    ends, end_of_row = batch.prompt_ends.unique(return_inverse=True)
    for index, layer in enumerate(plan.dirs.layers):
        for part in chunks(len(todo[index]), batch.layout.tokens.numel(), info.batch_tokens(config)):
            conditions = todo[index][part]
            copies = len(conditions)
            hooks = [(config.hook(layer), Edit(plan.edit, plan.change(index, conditions, len(batch.layout.tokens))))]
            with replay.from_layer(layer, copies):
                logits = logits_at(info, batch.layout.repeat(copies), *batch.repeated_sites(copies), hooks, share=share)
            edited = log_probabilities(logits, copies)
            effect = (batch.totals(edited) - baseline).cpu()
            if not effect.isfinite().all():
                raise MfgeomError(
                    f"The model gave non-finite logits with the edit at layer {layer}. Lower the dose, or use float32."
                )
            where = (index, conditions[:, :1], conditions[:, 1:], rows)
            results["kl"][where] = divergence(clean[0, ends], edited[:, ends])[:, end_of_row].cpu()
            results["effect"][where] = effect
            yield effect.numel()
