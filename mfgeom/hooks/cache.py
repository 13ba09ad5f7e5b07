"""Activations on disk, so that a text goes through a model once and a killed capture resumes.

1. A folder is named by everything that changes a text's activations.
2. It holds one file for each finished batch, with a checksum. A file that fails it is deleted.
3. A model that has been hooked or changed since it was loaded neither reads the cache nor writes to it.
4. A cache that cannot be written costs only time.
"""

import uuid
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Int
from safetensors import SafetensorError

from mfgeom.core.activations import Activations
from mfgeom.core.errors import MfgeomError
from mfgeom.core.numerics import in_full_precision
from mfgeom.core.provenance import Provenance
from mfgeom.core.stimuli import Stimuli
from mfgeom.core.storage.files import PathLike, cache_folder, digest
from mfgeom.core.storage.pruning import prune
from mfgeom.core.storage.tensors import FORMAT_VERSIONS, load_tensors, save_tensors
from mfgeom.engine.sites import layers_to_read
from mfgeom.hooks.capture import Piece, assemble, capture, pooled_pieces
from mfgeom.hooks.reading import Texts, as_stimuli, readings_of, stamp, twin_keys
from mfgeom.models.attached import is_hooked
from mfgeom.models.config import HookConfig
from mfgeom.models.identity.fingerprint import checksum, fingerprint
from mfgeom.models.identity.source import as_config, resolve_device, resolve_revision
from mfgeom.models.info import Model, info_of, model_name
from mfgeom.models.loading.load import load_model

_Found = Iterator[tuple[tuple[int, ...], Piece]]


class ActivationCache:
    """Captures for one config. The model is loaded only if some text is not on disk yet.

    Args:
        source: A hub id, a folder, a TOML file or a `HookConfig`.
        folder: Where to keep the files. By default `$MFGEOM_CACHE`, or else the user's cache folder.

    >>> source = mg.ActivationCache(name)
    >>> source.capture(["Rain fell."]).values.allclose(mg.capture(source.model, ["Rain fell."]).values)
    True
    """

    def __init__(self, source: PathLike | HookConfig, folder: PathLike | None = None) -> None:
        self.config = config = as_config(source)
        if config.pooling == "none":
            raise MfgeomError('Only pooled activations are cached. Set pooling to "mean" or "last".')
        identity = Provenance(model_name(config), resolve_revision(config), config.dtype, "raw")
        self.provenance = stamp(identity, config)
        settings = {**asdict(self.provenance), "model": None}
        paths = config.module and {**asdict(config.module), "factory": config.module.factory.rpartition(":")[2]}
        key = digest(FORMAT_VERSIONS["activations"], settings, config.layers, paths, resolve_device(config).type)
        self.n_layers: int | None = None
        """How many layers the whole model has. Known after the first capture."""
        self._root = Path(folder or cache_folder())
        self.folder = self._root / "activations" / key
        self._as_loaded: tuple[Any, ...] | None = None

    @cached_property
    def model(self) -> Model:
        """The model, which is loaded on first use."""
        model = load_model(self.config)
        self._as_loaded = self.provenance.revision, *_state(model)[1:]
        return model

    @in_full_precision
    def capture(self, stimuli: Texts) -> Activations:
        """What `mg.capture(self.model, stimuli)` gives, from disk where it can be.

        Args:
            stimuli: `Stimuli`, a text, a conversation, or a list of either.

        Returns:
            One vector for each layer and text.
        """
        stimuli = as_stimuli(stimuli)
        if "model" in vars(self) and not self._is_as_loaded():
            self.n_layers = len(info_of(self.model).layers)
            return capture(self.model, stimuli, self.config)
        ids, keys = pd.factorize(np.array(self._keys(stimuli), dtype=object))
        missing = {key: index for index, key in enumerate(keys)}
        found = chain(self._stored(missing), self._computed(missing, stimuli, ids))
        layers, first = next(found)
        pieces = chain([first], (piece for _, piece in found))
        return assemble(pieces, ids, stimuli, layers, self.provenance, resolve_device(self.config))

    def _is_as_loaded(self) -> bool:
        info_of(self.model).take_turn()
        return not is_hooked(info_of(self.model)) and _state(self.model) == self._as_loaded

    def _keys(self, stimuli: Stimuli) -> list[str]:
        """Where a text is read at its first difference, its twins matter too."""
        keys = [digest(text) for text in stimuli.inputs]
        if self.config.positions != "first_difference":
            return keys
        twins = pd.Series(keys).groupby(twin_keys(stimuli)).transform(lambda own: digest(sorted(own)))
        return list(map(digest, keys, twins))

    def _stored(self, missing: dict[str, int]) -> _Found:
        """Yield what is on disk, taking it out of `missing`."""
        for file in sorted(self.folder.glob("*.safetensors")):
            try:
                if missing.keys().isdisjoint(load_tensors(file, "activations", only=[])[1]["texts"]):
                    continue
                tensors, header = load_tensors(file, "activations")
                if header.pop("checksum") != digest(checksum(tensors), header):
                    raise MfgeomError(f"{file} is damaged.")
            except (MfgeomError, OSError, KeyError, TypeError):
                with suppress(OSError):
                    file.unlink()
                continue
            with suppress(OSError):
                file.touch()  # The files that were used longest ago are pruned first.
            rows = [row for row, key in enumerate(header["texts"]) if key in missing]
            ids, self.n_layers = np.array([missing.pop(header["texts"][row]) for row in rows]), header["n_layers"]
            yield tuple(header["layers"]), Piece(ids, tensors["values"][:, rows], tensors["norms"][:, rows])

    def _computed(self, missing: dict[str, int], stimuli: Stimuli, key_of_row: Int[np.ndarray, " row"]) -> _Found:
        if not missing:
            return
        info = info_of(self.model)
        info.take_turn()
        if info.revision != self.provenance.revision:
            raise MfgeomError(f"{self.config.model} has changed since this cache was opened. Open it again.")
        layers, self.n_layers = layers_to_read(info, self.config, None), len(info.layers)
        keys, ids = list(missing), np.array(list(missing.values()))
        readings, reading_of_row = readings_of(info, stimuli, self.config)
        first_rows = np.unique(key_of_row, return_index=True)[1][ids]
        for piece in pooled_pieces(
            info, [readings[index] for index in reading_of_row[first_rows]], self.config, layers
        ):
            self._save(piece, {"n_layers": self.n_layers, "layers": layers, "texts": [keys[i] for i in piece.ids]})
            yield layers, piece._replace(ids=ids[piece.ids])
        prune(self._root)

    def _save(self, piece: Piece, header: dict[str, Any]) -> None:
        tensors = {"values": piece.values, "norms": piece.norms}
        if torch.isfinite(piece.values).all():
            header["checksum"] = digest(checksum(tensors), header)
            with suppress(OSError, SafetensorError):
                save_tensors(self.folder / f"{uuid.uuid4().hex}.safetensors", "activations", tensors, header)


def _state(model: Model) -> tuple[Any, ...]:
    info = info_of(model)
    return info.revision, info.device.type, info.kind.is_processed, fingerprint(info.kind.root)
