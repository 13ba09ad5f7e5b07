"""Map the layers at which the model uses each direction, from one backward pass and against three nulls."""

from pathlib import Path
from typing import Annotated

from cyclopts import run

import mfgeom as mg
from mfgeom.cli.options import SEVERAL, SIGNED, Columns
from mfgeom.cli.scripts import Inputs


def main(
    *,
    edit: str = "add",
    layers: Annotated[list[int] | None, SEVERAL] = None,
    edit_positions: Annotated[str, SIGNED] = "all",
    controls: int = 999,
    out: Path = Path("mfgeom-slopes"),
    inputs: Inputs | None = None,
    columns: Columns | None = None,
) -> None:
    """Add or ablate, to first order, at these layers (default: all) and positions."""
    inputs = inputs or Inputs()
    model, acts = inputs.load(columns)
    dirs = mg.fit(acts.train, mg.mean_diff)
    found = mg.steering.slopes(
        model, dirs, inputs.task(), edit, layers, positions=edit_positions, acts=acts.train, controls=controls
    )
    summary = mg.steering.specificity(found)

    print(summary["p"].to_pandas().round(3).to_string(), summary["verdict"].to_pandas().to_string(), sep="\n\n")
    mg.save_result(summary, out / "slopes.nc")
    mg.plot.save(mg.plot.slope_map(summary), out / "slopes.png")


if __name__ == "__main__":
    with mg.errors_without_traceback():
        run(main)
