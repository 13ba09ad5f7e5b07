"""`help()` explains every argument and return value of everything public. tests/test_docs.py runs the examples."""

import inspect
import re
from functools import cached_property, reduce

import pytest

import mfgeom as mg

MODULES = {"mg": mg, "mg.steering": mg.steering, "mg.plot": mg.plot, "mg.data": mg.data, "mg.rewards": mg.rewards}
# fmt: off
MOST_USED = [
    "read_stimuli", "read_prompts", "check_stimuli", "load_model", "check_model", "capture", "fit", "bootstrap",
    "accuracy", "pair_accuracy", "auc", "cosine", "mean_cosine", "corrected_cosine", "add", "ablate", "noise",
    "save_result", "export_csv", "export_gguf", "errors_without_traceback", "steering.score", "steering.competence",
    "steering.slopes", "steering.sweep", "steering.specificity", "steering.generate", "steering.writers",
    "steering.readers", "steering.in_pass_fragility",
]
# fmt: on


def public():
    """Each public function and class by name, and the methods and properties that those classes define."""
    found = {}
    for prefix, module in MODULES.items():
        for name in module.__all__:
            value = getattr(module, name)
            if not callable(value):
                continue
            found[f"{prefix}.{name}"] = value
            members = vars(value) if inspect.isclass(value) else {}
            for member, definition in members.items():
                is_code = inspect.isroutine(definition) or isinstance(definition, property | cached_property)
                if is_code and not member.startswith("_") and member not in getattr(value, "_fields", ()):
                    found[f"{prefix}.{name}.{member}"] = getattr(value, member)
    return found


def section(docstring, title):
    """The indented lines under `Args:` or `Returns:`."""
    found = re.search(rf"^{title}:\n((?:\n*    .*\n?)+)", docstring, flags=re.M)
    return found[1] if found else ""


def gaps(thing):
    """What its docstring leaves unexplained, or explains although it is not there."""
    docstring = inspect.cleandoc(thing.__doc__ or "")
    if not docstring:
        return ["no docstring"]
    is_error = inspect.isclass(thing) and issubclass(thing, Exception)
    if is_error or not callable(thing):
        return []
    signature = inspect.signature(thing)
    arguments = set(signature.parameters) - {"self"}
    explained = set(re.findall(r"^    \**(\w+): \S", section(docstring, "Args"), flags=re.M))
    found = [f"{name} is not explained" for name in sorted(arguments - explained)]
    found += [f"{name} is no argument" for name in sorted(explained - arguments)]
    gives_value = not inspect.isclass(thing) and signature.return_annotation is not None
    if gives_value and not section(docstring, "Returns"):
        found.append("the return value is not explained")
    return found


PUBLIC = public()


@pytest.mark.parametrize("name", PUBLIC)
def test_arguments_and_return_values_are_explained(name):
    assert gaps(PUBLIC[name]) == []


@pytest.mark.parametrize("name", MOST_USED)
def test_the_most_used_functions_have_an_example_that_runs(name):
    docstring = inspect.getdoc(reduce(getattr, name.split("."), mg))
    calls = re.findall(rf"^(?:>>>|\.\.\.) .*\b{name.rpartition('.')[2]}\(.*", docstring, flags=re.M)
    assert [call for call in calls if "+SKIP" not in call]


def test_gaps_are_found():
    def scale(values, factor) -> float:
        """Scale values.

        Args:
            values: The values.
            offset: A name that has gone.
        """

    assert gaps(scale) == ["factor is not explained", "offset is no argument", "the return value is not explained"]
    assert gaps(lambda: None) == ["no docstring"]
    assert {"mg.fit", "mg.Directions.load", "mg.Stimuli.train", "mg.rewards.Maze.paper"} <= set(PUBLIC)
