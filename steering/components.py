"""Find the heads and MLPs that write each direction, and those that read it."""

from pathlib import Path
from typing import Annotated

from cyclopts import run

import mfgeom as mg
from mfgeom.cli.options import SIGNED, Columns
from mfgeom.cli.scripts import Inputs


def main(
    *,
    layer: int | None = None,
    edit_positions: Annotated[str, SIGNED] = "all",
    confirm: int = 0,
    out: Path = Path("mfgeom-components"),
    inputs: Inputs | None = None,
    columns: Columns | None = None,
) -> None:
    """Split the directions at one layer (default: the middle one), and confirm this many top components exactly."""
    inputs = inputs or Inputs()
    model, acts = inputs.load(columns)
    dirs = mg.fit(acts.train, mg.mean_diff)
    layer = dirs.layers[len(dirs.layers) // 2] if layer is None else layer
    results = {
        "writers": mg.steering.writers(model, dirs, acts.train.stimuli, layer, confirm=confirm),
        "readers": mg.steering.readers(
            model, dirs, inputs.task(), layer, positions=edit_positions, acts=acts.train, confirm=confirm
        ),
    }

    for name, result in results.items():
        shares = result[["share", "low", "high", "p"]].to_dataframe().sort_values("share", ascending=False)
        print(f"\nThe largest {name}", shares.groupby("concept").head(3).sort_index().round(3).to_string(), sep="\n")
        if confirm:
            print(result[["carried", "carried_p"]].to_dataframe().round(2).to_string())
        mg.save_result(result, out / f"{name}.nc")
        for number, concept in enumerate(result["concept"].to_numpy()[:12]):
            mg.plot.save(mg.plot.head_map(result, concept), out / f"{name}_{number}.png")


if __name__ == "__main__":
    with mg.errors_without_traceback():
        run(main)
