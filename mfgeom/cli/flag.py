"""`mfgeom flag`."""

from pathlib import Path

from mfgeom.cli.options import model_for
from mfgeom.core.errors import MfgeomError


def flag(
    monitor: Path, file: Path, /, *, out: Path = Path("flags.csv"), model: str | None = None, text: str | None = None
) -> None:
    """Score a file of texts or transcripts with a monitor, and write a table.

    Args:
        monitor: A file from Monitor.save, or from the analysis monitor.
        file: A table with a column of texts or conversations, or a .txt file with one text a line.
        out: The CSV file to write. It has the file's columns, and then flagged, p, score and length.
        model: The model, if it is not the hub model that the monitor names.
        text: The column of texts, if its name is not a usual one.
    """
    import pandas as pd

    import mfgeom as mg
    from mfgeom.core.display import progress
    from mfgeom.data.stimuli.unlabelled import read_texts
    from mfgeom.models.info import info_of
    from mfgeom.report.folder import require_writable
    from mfgeom.steering.monitors.gates import in_batches

    if out.resolve() in (file.resolve(), monitor.resolve()):
        raise MfgeomError("--out names an input, which would be overwritten. Name another file.")
    require_writable(out.parent)
    watcher, texts = mg.Monitor.load(monitor), read_texts(file, text)
    parts = []
    with progress("Flagging", len(texts), "text") as bar:
        for acts in in_batches(watcher, info_of(model_for(watcher.dirs.provenance, model)), texts):
            found = watcher.flags(acts).to_dataframe()
            parts.append(found.assign(p=watcher.p(acts).to_numpy()))
            bar.update(len(found))
    found = pd.concat(parts, ignore_index=True)
    found = found[["flagged", "p", "score", *found.columns.difference(["flagged", "p", "score"])]]
    given = texts.frame.drop(columns=["concept", "positive", "split", "messages"], errors="ignore")
    given = given.drop(columns=["group"] if given["group"].is_unique and given["group"].dtype.kind == "i" else [])
    given = given.rename(columns={name: f"source_{name}" for name in found})
    mg.export_csv(pd.concat([given, found], axis=1), out)
    print(
        f"Flagged {found['flagged'].sum():,} of {len(found):,} texts. Of texts like the monitor's negatives, it flags "
        f"at most {watcher.false_alarms:.2%}; other kinds of text are not covered.\nWrote {out}"
    )
