"""Inject Gaussian noise inside the forward pass, and map where the probes stop working."""

from pathlib import Path
from typing import Annotated

from cyclopts import run

import mfgeom as mg
from mfgeom.cli.options import SEVERAL, SIGNED, Columns
from mfgeom.cli.scripts import Inputs


def main(
    *,
    layers: Annotated[list[int] | None, SEVERAL] = None,
    edit_positions: Annotated[str, SIGNED] = "all",
    scale: str = "rms",
    seed: int = 0,
    out: Path = Path("mfgeom-in-pass-noise"),
    inputs: Inputs | None = None,
    columns: Columns | None = None,
) -> None:
    """Inject at these layers (default: four depths) and positions, with sigma in rms or raw units."""
    model, acts = (inputs or Inputs()).load(columns)
    options = {"positions": edit_positions, "scale": scale, "seed": seed, "checkpoint": out / "progress"}
    result = mg.steering.in_pass_fragility(model, mg.fit(acts.train), acts.test.stimuli, layers, **options)

    print("Critical sigma", result["critical_sigma"].to_pandas().T.round(2).to_string(), sep="\n")
    print("KL at the output", result["kl"].to_pandas().round(3).to_string(), sep="\n")
    mg.save_result(result, out / "in_pass_fragility.nc")
    mg.plot.save(mg.plot.fragility_map(result), out / "in_pass_fragility.png")


if __name__ == "__main__":
    with mg.errors_without_traceback():
        run(main)
