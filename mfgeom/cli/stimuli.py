"""`mfgeom stimuli`."""

from pathlib import Path

from mfgeom.cli.options import Columns
from mfgeom.cli.show import table
from mfgeom.core.errors import MfgeomError

MOST_CONCEPTS = 30


def stimuli(*files: Path, keywords: bool = True, columns: Columns | None = None) -> None:
    """Show how a file of stimuli is read, and apply the quality gates. Exit status 1 means wrong results.

    Args:
        files: A CSV, TSV, xlsx, JSON, JSONL or Parquet file, or one file a class. Default: the bundled set.
        keywords: Look for moral words in the negatives.
    """
    from mfgeom.data import check_stimuli, foundations

    found = (columns or Columns()).read(list(files)) if files else foundations()
    found.train.require_both_classes(" in the train split")
    print(found, *found.notes, sep="\n")
    frame = found.frame.assign(negative=~found.frame["positive"], test=found.frame["split"] == "test")
    counts = frame.groupby("concept", sort=False)[["positive", "negative", "test"]].sum()
    table(["concept", "positive", "negative", "held out"], counts.head(MOST_CONCEPTS).itertuples())
    findings = check_stimuli(found, keywords=keywords)
    if len(findings):
        table(list(findings), findings.itertuples(index=False))
    if failed := findings["gate"][findings["severity"] == "error"].unique().tolist():
        raise MfgeomError(f"The stimuli fail these gates: {', '.join(failed)}.")
    print("The stimuli pass, with warnings." if len(findings) else "The stimuli pass every gate.")
