"""Project each direction out of the stream, against three nulls (the paper's Appendix F, with controls)."""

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
    to: str | None = None,
    controls: int = 20,
    out: Path = Path("mfgeom-ablation"),
    inputs: Inputs | None = None,
    columns: Columns | None = None,
) -> None:
    """Ablate at these layers (default: the middle one) and positions, to the training mean or to zero."""
    inputs = inputs or Inputs()
    model, acts = inputs.load(columns)
    dirs = mg.fit(acts.train, mg.mean_diff, controls=controls)
    options = {"positions": edit_positions, "to": to, "controls": controls, "checkpoint": out / "progress"}
    summary = mg.steering.specificity(mg.steering.sweep(model, dirs, inputs.task(), "ablate", layers, **options))

    shown = summary[["on_target", "off_target", "specificity", "kl", "p", "cell_verdict"]]
    print(shown.to_dataframe().round(3).to_string())
    mg.save_result(summary, out / "ablation.nc")
    mg.plot.save(mg.plot.against_controls(summary), out / "ablation.png")


if __name__ == "__main__":
    with mg.errors_without_traceback():
        run(main)
