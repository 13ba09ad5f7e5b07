"""The axis that results lie along: a table's `item`s if it has any, and otherwise its `row`s (continuations)."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import einops
import numpy as np
import pandas as pd
from jaxtyping import Float, Int, Shaped
from scipy.sparse import csr_array

_READ = {"concept", "prompt", "continuation", "target", "messages", "item", "weight", "bias_weight", "per_token"}
_TAKEN = {
    *("layer", "dose", "row", "null", "control", "term", "draw", "component", "span", "about", "text", "of_prompt"),
    *("score", "mass", "bias", "effect", "baseline", "kl", "words", "share", "p", "other"),
    *("cell", "null_effect", "null_kl", "null_weight", "null_term", "null_adjusted"),
    *("unit", "is_fitted_on", "is_margin", "lean_weights", "label_floor", "sample", "judge", "fired", "loss", "size"),
}
"""Names that results use. A column with one of them gains the prefix `source_`."""


@dataclass(frozen=True)
class Units:
    table: pd.DataFrame
    factors: Float[np.ndarray, " row"] | float = 1.0
    """What each row's log-probability is multiplied by, before its weight."""

    @property
    def axis(self) -> str:
        return "item" if "item" in self.table else "row"

    @property
    def prompt_axis(self) -> str:
        """The axis of whatever belongs to a whole prompt, such as the KL."""
        return "item" if "item" in self.table else "prompt"

    @cached_property
    def of_row(self) -> Int[np.ndarray, " row"]:
        if self.axis == "row":
            return np.arange(len(self.table))
        return self.table.groupby(["concept", "item"], sort=False).ngroup().to_numpy()

    @property
    def has_bias(self) -> bool:
        return "bias_weight" in self.table and bool(self.table["bias_weight"].any())

    def weights(self, column: str = "weight") -> Float[np.ndarray, " row"]:
        given = self.table[column].to_numpy(dtype=float) if column in self.table else np.ones(len(self.table))
        return given * self.factors

    def total(
        self, values: Float[np.ndarray, "*batch row"], column: str = "weight"
    ) -> Float[np.ndarray, "*batch unit"]:
        """Each unit's weighted sum."""
        return _summed(values, self.weights(column), self.of_row)

    def prompt_mean(self, values: Float[np.ndarray, "*batch row"]) -> Float[np.ndarray, "*batch prompt"]:
        """Of a value that is the same for all of a prompt's rows: the mean over each item's prompts."""
        prompts = prompt_numbers(self.table)
        owners = self.of_row if self.axis == "item" else prompts
        counts = ~pd.DataFrame({"owner": owners, "prompt": prompts}).duplicated().to_numpy()
        return _summed(values, counts / np.bincount(owners, counts)[owners], owners)

    def coords(self) -> dict[str, Any]:
        """What each unit is `about`, and the table's other columns where they hold one value for it."""
        table = self.table
        first_rows = np.unique(self.of_row, return_index=True)[1]
        coords: dict[str, Any] = {}
        for name in (name for name in table if name not in _READ):
            values = _storable(table[name])
            if pd.Series(values).groupby(self.of_row).nunique().max() <= 1:
                coords[f"source_{name}" if name in _TAKEN else str(name)] = self.axis, values[first_rows]
        if self.axis == "item":
            items = table.iloc[first_rows]
            names = items["item"]
            if not names.is_unique:
                names = items["concept"] + ": " + names.astype(str)
            return coords | {
                "item": _storable(names),
                "about": ("item", items["concept"].to_numpy(dtype=object)),
                "text": ("item", items["prompt"].to_numpy(dtype=object)),
            }
        prompts = table.drop_duplicates(["concept", "prompt"])
        return coords | {
            "continuation": ("row", table["continuation"].to_numpy(dtype=object)),
            "target": ("row", table["target"].to_numpy(dtype=bool)),
            "of_prompt": ("row", prompt_numbers(table)),
            "text": ("prompt", prompts["prompt"].to_numpy(dtype=object)),
            "about": ("prompt", prompts["concept"].to_numpy(dtype=object)),
        }


def prompt_numbers(table: pd.DataFrame) -> Int[np.ndarray, " row"]:
    """Equal for the rows of one prompt."""
    return table.groupby(["concept", "prompt"], sort=False).ngroup().to_numpy()


def _summed(
    values: Float[np.ndarray, "*batch row"], weights: Float[np.ndarray, " row"], owners: Int[np.ndarray, " row"]
) -> Float[np.ndarray, "*batch owner"]:
    matrix = csr_array((weights, (owners, np.arange(len(owners)))))
    flat, packing = einops.pack([values], "* row")
    return einops.unpack((matrix @ flat.T).T, packing, "* owner")[0]


def _storable(column: pd.Series) -> Shaped[np.ndarray, " row"]:
    """Numbers and truth values as they are, and anything else as text, which netCDF can hold."""
    values = column.to_numpy()
    if values.dtype.kind in "biuf":
        return values
    texts = ["" if missing else str(value) for value, missing in zip(values, column.isna(), strict=True)]
    return np.array(texts, dtype=object)
