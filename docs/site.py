"""MkDocs hooks. The site has the repository's layout, so that the same links work in both."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parents[1]
PUBLISHED = ["*.md", "LICENSE", "CITATION.cff", "docs/*.md", "docs/*.png", "hooks/*", "steering/*.py", "examples/*.*"]
PUBLISHED += ["examples/optimism/*", "examples/custom_model/*.*"]


def on_files(files: Files, config: Any) -> Files:
    theme = [file for file in files if file.src_dir != config.docs_dir]
    paths = [path.relative_to(ROOT).as_posix() for pattern in PUBLISHED for path in sorted(ROOT.glob(pattern))]
    own = [File(path, str(ROOT), config.site_dir, config.use_directory_urls) for path in paths]
    return Files([*theme, *own, File.generated(config, "docs/reference.md", content="\n\n".join(_reference()))])


def _reference() -> Iterator[str]:
    import mfgeom as mg

    yield "# Reference\n\nEvery public function and class, from its docstring."
    for module in (mg, mg.steering, mg.judges, mg.data, mg.plot, mg.rewards):
        prefix = module.__name__.replace("mfgeom", "mg")
        yield f"## {prefix}"
        for name in sorted(module.__all__, key=str.lower):
            if inspect.isroutine(own := inspect.unwrap(getattr(module, name))) or inspect.isclass(own):
                labels = f"heading: {prefix}.{name}, toc_label: {name}"
                yield f"::: {own.__module__}.{own.__name__}\n    options: {{{labels}}}"


class FencedExamples(griffe.Extension):
    """A docstring ends with its example, which Markdown would take for a quotation."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"^>>>.*", "```pycon\n\\g<0>\n```", obj.docstring.value, flags=re.M | re.S)
