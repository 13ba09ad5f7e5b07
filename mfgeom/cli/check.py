"""`mfgeom check`."""

from pathlib import Path

from mfgeom.cli.options import Reading
from mfgeom.cli.show import table
from mfgeom.core.errors import MfgeomError

_WORDS = {True: "pass", False: "FAIL", None: "note"}


def check(
    model: str | None = None, *, hooks: Path | None = None, revision: str | None = None, reading: Reading | None = None
) -> None:
    """Prove that a model and its config give right numbers. Exit status 0 means that they do.

    Args:
        model: A hub id, a folder or a hook config.
        hooks: A hook config in TOML.
        revision: A branch, tag or commit on the hub.
    """
    if model is None and hooks is None:
        raise MfgeomError("Name the model to check, as in `mfgeom check NAME`, or give --hooks.")
    from mfgeom.hooks.check import check_model

    config = (reading or Reading()).config(model, hooks, revision=revision)
    rows = list(check_model(config).itertuples(index=False))
    table(["result", "check", "detail"], [(_WORDS[row.passed], row.check, row.detail) for row in rows])
    if failed := [row.check for row in rows if _WORDS[row.passed] == "FAIL"]:
        raise MfgeomError(
            f"{config.model} failed: {'; '.join(failed)}. Check hook_name and site, and try float32. Until it "
            "passes, do not trust numbers from this config."
        )
    print(f"{config.model} is usable.")
