"""Steering and ablation sweeps beside deepsteer's, on 24 prompts at an early, a middle and a late layer.

A cell is one direction at one layer and dose. We run every cell of the grid. The peer's cost is the same for
every cell, so it runs one a layer, and those are compared with ours.
"""

from collections.abc import Iterator
from functools import partial

import torch
from deepsteer import WhiteBoxModel
from deepsteer.causal.ablation import ablation_sweep
from deepsteer.causal.steering import steering_sweep

import mfgeom as mg
from benchmarks.common import MODEL, Row, block_seconds, require_close, some_prompts, timed

LAYERS, DOSES = [5, 15, 25], [1.0, 2.0, 5.0, 10.0, 20.0]


def rows() -> Iterator[Row]:
    config = mg.HookConfig.paper(model=MODEL, device="cpu")
    model, peer = mg.load_model(config), WhiteBoxModel(MODEL, device="cpu", torch_dtype=torch.float32)
    dirs = mg.fit(mg.capture(model, mg.data.foundations().test, layers=LAYERS), mg.mean_diff)
    table = some_prompts()
    records = [
        {
            "prompt": prompt,
            "target_foundation": concept,
            "continuations": [{"text": row.continuation, "is_target": row.target} for row in group.itertuples()],
        }
        for (concept, prompt), group in table.groupby(["concept", "prompt"], sort=False)
    ]
    care = {"care": {layer: dirs.values[index, 0].numpy() for index, layer in enumerate(LAYERS)}}
    ids = peer.tokenizer([record["prompt"] for record in records]).input_ids
    limit = block_seconds(peer.model, ids) * sum(29 - layer for layer in LAYERS) / (30 * len(LAYERS))
    mg.steering.sweep(model, dirs, table[:3], layers=[25], doses=[1], controls=0)
    for edit, theirs in (("add", partial(steering_sweep, alphas=[5.0])), ("ablate", ablation_sweep)):
        expected = timed(partial(theirs, peer, care, LAYERS, records))
        found = timed(partial(mg.steering.sweep, model, dirs, table, edit, LAYERS, DOSES, "raw", controls=0))
        summary = mg.steering.specificity(found.value).sel(concept="care")
        summary = summary.sel(dose=5.0) if edit == "add" else summary
        cells = {layer: cell[5.0] if edit == "add" else cell for layer, cell in expected.value["care"].items()}
        error = max(
            abs(cell[f"{term}_mean_delta"] - float(summary[term].sel(layer=layer)))
            for layer, cell in cells.items()
            for term in ("on_target", "off_target")
        )
        count = found.value["kl"].isel(prompt=0).size
        note = f"{require_close('largest difference', error, 1e-3)}; mean of {count} cells, baseline included"
        job = f"{'Steering' if edit == 'add' else 'Ablation'} sweep, one cell of 24 prompts"
        yield Row(job, found.seconds / count, found.peak_mb, "deepsteer", expected.seconds / len(LAYERS), limit, note)
