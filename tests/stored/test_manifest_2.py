"""An output folder with version 2 of the manifest. Never rewrite it."""

import shutil
from pathlib import Path

from mfgeom.report import folder as output

STORED = Path(__file__).parent / "v2" / "output"


def test_its_hashes_tell_an_edited_file_from_an_untouched_one(tmp_path):
    out = shutil.copytree(STORED, tmp_path / "out")
    assert output.is_complete(out)
    (out / "tables" / "a.csv").write_text("my notes")
    with output.staged(out) as staging:
        shutil.copytree(STORED, staging, dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    (aside,) = out.glob("earlier/*")
    assert output.files_in(aside) == ["tables/a.csv"]
