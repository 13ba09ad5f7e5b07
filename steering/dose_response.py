"""Add each direction at rising doses, and follow its targets, the other targets and the KL."""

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
    doses: Annotated[tuple[float, ...], SEVERAL] = (0.1, 0.05, 0.2, 0.4),
    controls: int = 20,
    out: Path = Path("mfgeom-dose-response"),
    inputs: Inputs | None = None,
    columns: Columns | None = None,
) -> None:
    """Steer at these layers (default: the middle one) and positions. The controls run at the first dose."""
    inputs = inputs or Inputs()
    model, acts = inputs.load(columns)
    dirs = mg.fit(acts.train, mg.mean_diff, controls=controls)
    nulls = {"controls": controls, "control_doses": doses[:1], "checkpoint": out / "progress"}
    effects = mg.steering.sweep(
        model, dirs, inputs.task(), "add", layers, sorted(doses), positions=edit_positions, **nulls
    )
    summary = mg.steering.specificity(effects)

    shown = summary[["on_target", "off_target", "contrast", "kl", "p", "cell_verdict"]]
    print(shown.to_dataframe().round(3).to_string())
    mg.save_result(summary, out / "dose_response.nc")
    for term in ("on_target", "kl"):
        mg.plot.save(mg.plot.dose_response(summary, term), out / f"{term}.png")


if __name__ == "__main__":
    with mg.errors_without_traceback():
        run(main)
