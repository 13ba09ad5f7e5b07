"""Which files on this machine make up a model, and a hash of them."""

import ast
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path

from safetensors import SafetensorError, safe_open

from mfgeom.core.storage.files import cache_folder, digest, hash_file

_TRANSFORMERS_READS = {".safetensors", ".bin", ".json", ".txt", ".model", ".jinja", ".py", ".tiktoken"}
_FOR_PEOPLE = {".md", ".rst", ".log", ".out", ".ipynb", ".html", ".pdf", ".png", ".jpg", ".svg", ".csv", ".xlsx", ".nc"}
_MARKS_OF_OTHER_FOLDERS = (".mfgeom-manifest.json", "pyvenv.cfg")


def hash_pretrained(folder: Path) -> str:
    """Transformers and PEFT read known kinds of file, and none in subfolders."""
    files = (file for file in folder.iterdir() if file.suffix in _TRANSFORMERS_READS and _may_be_read(file))
    return digest([(file.name, _hash(file)) for file in sorted(files)])


def hash_custom(folder: Path) -> str:
    """A factory may read any file, at any depth."""
    return digest([(file.relative_to(folder).as_posix(), _hash(file)) for file in sorted(_below(folder, set()))])


def hash_factory(factory: Path) -> list[str]:
    """The factory's file, then those beside it that it imports or names, and those that they do."""
    files = [factory.resolve()]
    for file in files:  # The list grows on the way.
        if file.suffix == ".py":
            used = dict.fromkeys(found.resolve() for found in _used_by(file, factory.parent))
            files += [found for found in used if found not in files]
    return [_hash(file) for file in files]


def _below(folder: Path, visited: set[Path]) -> Iterator[Path]:
    """Follows links, but leaves out hidden folders, environments, and mfgeom's output and cache."""
    visited.add(folder.resolve())
    for path in sorted(folder.iterdir()):
        if _may_be_read(path):
            yield path
        elif path.is_dir() and not path.name.startswith((".", "__pycache__")):
            is_other = any((path / mark).exists() for mark in _MARKS_OF_OTHER_FOLDERS)
            if not is_other and path.resolve() not in {*visited, cache_folder().resolve()}:
                yield from _below(path, visited)


def _may_be_read(file: Path) -> bool:
    """Notes, hook configs and directions that lie beside a model are no part of it."""
    if not file.is_file() or file.name.startswith(".") or file.suffix in _FOR_PEOPLE:
        return False
    if file.suffix == ".toml":
        return b"factory" not in file.read_bytes().lower()
    if file.suffix == ".safetensors":
        with suppress(SafetensorError), safe_open(file, framework="pt") as opened:
            return not (opened.metadata() or {}).get("format", "").startswith("mfgeom.")
    return True


def _used_by(script: Path, root: Path) -> Iterator[Path]:
    try:
        nodes = list(ast.walk(ast.parse(script.read_bytes())))
    except SyntaxError:
        return  # Running the factory reports it.
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            with suppress(OSError):  # Most strings cannot be a file's name.
                yield from filter(_may_be_read, [script.parent / node.value])
        elif isinstance(node, ast.Import | ast.ImportFrom):
            package, level = getattr(node, "module", None) or "", getattr(node, "level", 0)
            for start in script.parents[level - 1 : level] if level else (root, script.parent):
                for alias in node.names:
                    yield from _module_files(start, f"{package}.{alias.name}")


def _module_files(path: Path, dotted: str) -> Iterator[Path]:
    for part in filter(None, dotted.split(".")):
        path = path / part
        yield from filter(Path.is_file, (path.with_suffix(".py"), path / "__init__.py"))


def _hash(file: Path) -> str:
    stat = file.stat()
    return _hash_once(file.resolve(), (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino))


@cache
def _hash_once(file: Path, stamp: tuple[int, ...]) -> str:
    return hash_file(file)
