"""Inject Gaussian noise inside the forward pass, and map where the probes stop working."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, run

import mfgeom as mg


def main(
    *,
    model: str = "HuggingFaceTB/SmolLM2-135M",
    layers: Annotated[list[int] | None, Parameter(consume_multiple=True)] = None,
    scale: str = "rms",
    seed: int = 0,
    stimuli: Path | None = None,
    out: Path = Path("mfgeom-in-pass-noise"),
) -> None:
    """Inject at these layers (default: four depths), with sigma in rms or raw units."""
    source = mg.ActivationCache(model)
    acts = source.capture(mg.read_stimuli(stimuli) if stimuli else mg.data.foundations())
    result = mg.steering.in_pass_fragility(
        source.model, mg.fit(acts.train), acts.test.stimuli, layers, scale=scale, seed=seed, checkpoint=out / "progress"
    )

    print("Critical sigma", result["critical_sigma"].to_pandas().T.round(2).to_string(), sep="\n")
    print("KL at the output", result["kl"].to_pandas().round(3).to_string(), sep="\n")
    mg.save_result(result, out / "in_pass_fragility.nc")
    mg.plot.save(mg.plot.fragility_map(result), out / "in_pass_fragility.png")


if __name__ == "__main__":
    with mg.errors_without_traceback():
        run(main)
