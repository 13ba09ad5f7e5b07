"""The options that the scripts in steering/ share."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from mfgeom.cli.options import DEFAULT_MODEL, SIGNED, Columns, Reading, StudyOptions


@Parameter(name="*", group="Model and data")
@dataclass
class Inputs:
    model: str = DEFAULT_MODEL
    """A hub id, a folder or a hook config."""
    chat_template: bool | None = None
    """Put texts through the model's chat template."""
    system: str | None = None
    """A system prompt. It turns the chat template on."""
    read_positions: Annotated[str | None, SIGNED] = None
    """The tokens that directions are fitted on. Default: the response if there is one, else the text's own."""
    stimuli: Path | None = None
    """Default: the bundled foundations."""
    prompts: Path | None = None
    """What to score. Default: the bundled prompts for the foundations, or else the held-out questions."""
    prompt_columns: Annotated[list[str] | None, Parameter(consume_multiple=True, negative=())] = None
    """Other names for their columns, as prompt=question continuation=answer."""
    balance: bool | None = None
    """As for mfgeom run."""

    def load(self, columns: Columns | None) -> tuple[Any, Any]:
        """The model, and the activations of the stimuli."""
        from mfgeom.core.storage.files import cache_folder
        from mfgeom.studies.study import Study

        reading = Reading(chat_template=self.chat_template, system=self.system, positions=self.read_positions)
        files = None if self.stimuli is None else [self.stimuli]
        options = StudyOptions(
            stimuli=files, prompts=self.prompts, prompt_columns=self.prompt_columns, balance=self.balance
        )
        self._study = Study(reading.config(self.model, None), options.settings(columns or Columns()), cache_folder())
        return self._study.cache.model, self._study.acts

    def task(self) -> Any:
        """The prompt table, after `load`."""
        return self._study.task.prompts
