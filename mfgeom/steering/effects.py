"""A sweep's raw results as a labelled dataset."""

import einops
import numpy as np
import pandas as pd
import xarray as xr
from torch import Tensor

from mfgeom.steering.plan import NULLS, Plan


def as_dataset(plan: Plan, prompts: pd.DataFrame, results: dict[str, Tensor]) -> xr.Dataset:
    k = len(plan.dirs.concepts)
    coords = prompt_coords(prompts)
    first_rows = np.unique(coords["of_prompt"][1], return_index=True)[1]
    variables = {"baseline": (["row"], results["baseline"].double().numpy())}
    for name, axis, values in (("effect", "row", results["effect"]), ("kl", "prompt", results["kl"][..., first_rows])):
        array = values.double().numpy()
        variables[name] = (["layer", "concept", "dose", axis], array[:, :k])
        if plan.controls:
            null = einops.rearrange(array[:, k:], "layer (null control) ... -> null control layer ...", null=len(NULLS))
            variables[f"null_{name}"] = (["null", "control", "layer", "dose", axis], null)
    axes = {"layer": list(plan.dirs.layers), "concept": list(plan.dirs.concepts), "dose": list(plan.doses)}
    dataset = xr.Dataset(variables, {**axes, **coords, **({"null": NULLS} if plan.controls else {})})
    return dataset if plan.edit == "add" else dataset.isel(dose=0, drop=True)


def prompt_coords(prompts: pd.DataFrame) -> dict[str, tuple[str, np.ndarray]]:
    """`row` runs over the table's rows (continuations), and `prompt` over its distinct prompts."""
    firsts = prompts.drop_duplicates(["concept", "prompt"])
    return {
        "continuation": ("row", prompts["continuation"].to_numpy(dtype=object)),
        "target": ("row", prompts["target"].to_numpy(dtype=bool)),
        "of_prompt": ("row", prompts.groupby(["concept", "prompt"], sort=False).ngroup().to_numpy()),
        "text": ("prompt", firsts["prompt"].to_numpy(dtype=object)),
        "about": ("prompt", firsts["concept"].to_numpy(dtype=object)),
    }
