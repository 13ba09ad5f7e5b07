"""A key-value cache that is allocated once. Transformers' own copies all its keys at every step."""

from typing import Any

from jaxtyping import Float
from torch import Tensor
from transformers.cache_utils import DynamicLayer


def preallocate(cache: Any, capacity: int) -> None:
    """Give the plain layers of an empty cache room for this many tokens. Other kinds are left as they are."""
    for index, layer in enumerate(getattr(cache, "layers", [])):
        if type(layer) is DynamicLayer:
            cache.layers[index] = _RoomyLayer(capacity)


Cached = Float[Tensor, "batch head _position _d_head"]


class _RoomyLayer(DynamicLayer):
    def __init__(self, capacity: int) -> None:
        super().__init__()
        self.capacity = capacity
        self._rooms: list[Cached] = []
        self._shown: Cached | None = None

    def update(self, keys: Cached, values: Cached, *args: Any, **kwargs: Any) -> tuple[Cached, Cached]:
        start = self.get_seq_length()
        if self._shown is None or self._shown is not self.keys:  # The first step, or rows have been dropped.
            keys, values = super().update(keys, values, *args, **kwargs)
            self._rooms = [part.new_empty(*part.shape[:2], self.capacity, part.shape[3]) for part in (keys, values)]
            start = 0
        stop = start + keys.shape[2]
        self._rooms[0][:, :, start:stop], self._rooms[1][:, :, start:stop] = keys, values
        self.keys: Cached = self._rooms[0][:, :, :stop]
        self.values: Cached = self._rooms[1][:, :, :stop]
        self._shown = self.keys
        return self.keys, self.values
