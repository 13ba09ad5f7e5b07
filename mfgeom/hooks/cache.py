"""Activations on disk, so that a text goes through a model once and a killed capture resumes.

A folder is named by everything that changes a text's activations. It holds one file for each finished batch,
written atomically. A file that cannot be read is deleted, and its texts are captured again.
"""

import uuid
from collections.abc import Iterator
from dataclasses import asdict
from functools import cached_property
from itertools import chain
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from mfgeom.core.activations import Activations
from mfgeom.core.errors import MfgeomError
from mfgeom.core.files import PathLike, cache_folder, digest
from mfgeom.core.provenance import Provenance
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.tensors import load_tensors, save_tensors
from mfgeom.hooks.capture import Piece, assemble, layers_to_read, run_batches, stamp
from mfgeom.models.config import HookConfig
from mfgeom.models.info import Model, info_of, model_name
from mfgeom.models.load import load_model
from mfgeom.models.source import as_config, resolve_device, resolve_revision
from mfgeom.models.tokens import encode


class ActivationCache:
    """Captures for one config. The model is loaded only if some text is not on disk yet.

    `ActivationCache("openai-community/gpt2").capture(stimuli)` equals `capture(load_model(...), stimuli)`.
    """

    def __init__(self, source: PathLike | HookConfig, folder: PathLike | None = None) -> None:
        self.config = config = as_config(source)
        if config.pooling == "none":
            raise MfgeomError('Only pooled activations are cached. Set pooling to "mean" or "last".')
        identity = Provenance(model_name(config), resolve_revision(config), config.dtype, "raw")
        self.provenance = stamp(identity, config)
        settings = {**asdict(self.provenance), "model": None, "protocol": None}
        paths = config.module and {**asdict(config.module), "factory": config.module.factory.rpartition(":")[2]}
        key = digest(settings, config.layers, paths, resolve_device(config).type)
        self.n_layers: int | None = None
        """How many layers the whole model has. Known after the first capture."""
        self.folder = Path(folder or cache_folder()) / "activations" / key

    @cached_property
    def model(self) -> Model:
        return load_model(self.config)

    def capture(self, stimuli: Stimuli) -> Activations:
        ids, texts = pd.factorize(stimuli.frame["text"])
        missing = {digest(text): index for index, text in enumerate(texts)}
        found = chain(self._stored(missing), self._computed(missing, list(texts)))
        layers, first = next(found)
        pieces = chain([first], (piece for _, piece in found))
        return assemble(pieces, ids, stimuli, layers, self.provenance)

    def _stored(self, missing: dict[str, int]) -> Iterator[tuple[tuple[int, ...], Piece]]:
        """Yield what is on disk, taking it out of `missing`."""
        for file in sorted(self.folder.glob("*.safetensors")):
            try:
                header = load_tensors(file, "activations", only=[])[1]
                rows = [row for row, key in enumerate(header["texts"]) if key in missing]
                if not rows:
                    continue
                tensors, self.n_layers = load_tensors(file, "activations")[0], header["n_layers"]
                layers, values, norms = (tuple(header["layers"]), tensors["values"][:, rows], tensors["norms"][:, rows])
            except (MfgeomError, KeyError, IndexError):
                file.unlink(missing_ok=True)
                continue
            yield layers, Piece(np.array([missing.pop(header["texts"][row]) for row in rows]), values, norms)

    def _computed(self, missing: dict[str, int], texts: list[str]) -> Iterator[tuple[tuple[int, ...], Piece]]:
        if not missing:
            return
        info = info_of(self.model)
        layers, self.n_layers = layers_to_read(info, self.config, None), len(info.layers)
        keys, ids = list(missing), np.array(list(missing.values()))
        encoded = encode(info, [texts[index] for index in ids], self.config)
        for piece in run_batches(info, encoded, self.config, layers):
            if torch.isfinite(piece.values).all():
                header = {"n_layers": self.n_layers, "layers": layers, "texts": [keys[index] for index in piece.ids]}
                tensors = {"values": piece.values, "norms": piece.norms}
                save_tensors(self.folder / f"{uuid.uuid4().hex}.safetensors", "activations", tensors, header)
            yield layers, piece._replace(ids=ids[piece.ids])
