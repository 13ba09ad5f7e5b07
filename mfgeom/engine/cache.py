"""Key-value caches that copy less. Transformers' own keeps a copy of all its keys for every row, anew at each step."""

import copy
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from mfgeom.models.info import ModelInfo


def new_cache(info: ModelInfo, rows: int, capacity: int) -> Any:
    """An empty cache, whose plain layers have room for this many tokens. Other kinds are left as they are."""
    cache = info.kind.new_cache(rows)
    for index, layer in enumerate(getattr(cache, "layers", [])):
        if type(layer) is DynamicLayer:
            cache.layers[index] = _RoomyLayer(capacity)
    return cache


def can_spread(info: ModelInfo) -> bool:
    """Whether all of the cache's layers are plain ones, with no sliding window or recurrent state."""
    layers = getattr(new_cache(info, 1, 1), "layers", [])
    return bool(layers) and all(isinstance(layer, _RoomyLayer) for layer in layers)


def for_every_row(info: ModelInfo, prefix: Any, rows: int) -> Any:
    """From the cache of one row's opening, a cache for one pass of many rows that all open so."""
    layers = getattr(prefix, "layers", [])
    if layers and all(type(layer) is DynamicLayer for layer in layers):
        cache = copy.copy(prefix)
        cache.layers = [_SharedLayer(layer) for layer in layers]
        return cache
    cache = copy.deepcopy(prefix)
    info.kind.select_rows(cache, torch.zeros(rows, dtype=torch.long, device=info.device))
    return cache


Cached = Float[Tensor, "batch head _position _d_head"]


class _RoomyLayer(DynamicLayer):
    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self._rooms: list[Cached] = []
        self._shown: Cached | None = None

    def update(self, keys: Cached, values: Cached, *args: Any, **kwargs: Any) -> tuple[Cached, Cached]:
        start = self.get_seq_length()
        if not start:
            super().update(keys[:, :, :0], values[:, :, :0], *args, **kwargs)
        if self._shown is not self.keys:  # The first step, or the rows have changed.
            self._rooms = [part.new_empty(*part.shape[:2], self.capacity, part.shape[3]) for part in (keys, values)]
            if start:
                self._rooms[0][:, :, :start], self._rooms[1][:, :, :start] = self.keys, self.values
        stop = start + keys.shape[2]
        self._rooms[0][:, :, start:stop], self._rooms[1][:, :, start:stop] = keys, values
        self.keys: Cached = self._rooms[0][:, :, :stop]
        self.values: Cached = self._rooms[1][:, :, :stop]
        self._shown = self.keys
        return self.keys, self.values

    def spread(self, rows: Int[Tensor, " row"], columns: Int[Tensor, "row column"]) -> None:
        """Make new rows, each from these columns of one old row."""
        index = rows[:, None].to(self.keys.device), slice(None), columns.to(self.keys.device)
        self.keys, self.values = (part[index].transpose(1, 2) for part in (self.keys, self.values))


class _SharedLayer(DynamicLayer):
    """Puts one row's keys and values before every row's own. It keeps nothing, since no pass follows."""

    def __init__(self, opening: DynamicLayer) -> None:
        self.__dict__.update(opening.__dict__)

    def update(self, keys: Cached, values: Cached, *args: Any, **kwargs: Any) -> tuple[Cached, Cached]:
        return _after(self.keys, keys), _after(self.values, values)


def _after(opening: Float[Tensor, "1 head _opening d_head"], own: Cached) -> Cached:
    return torch.cat([opening.expand(len(own), -1, -1, -1), own], dim=2)
