"""Stands in for downloads of model weights, so that a pretrained model runs with the random ones it has."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

# torch.hub's function. Libraries that wrap it keep its name.
_LOADER = "load_state_dict_from_url"


class _NoWeights(dict[str, Any]):
    """An empty checkpoint in which every key can be read or deleted."""

    def __missing__(self, key: str) -> "_NoWeights":
        return _NoWeights()

    def __delitem__(self, key: str) -> None:
        self.pop(key, None)


class Weights:
    """Serves each download from the user's folder, by its file name, or else leaves the model as it is."""

    stood_in = 0  # how many downloads got no real weights, in this process

    def __init__(self, folder: str | None) -> None:
        self._folder = folder

    def install(self, package: str) -> None:
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in (package, "torch") and _LOADER in getattr(module, "__dict__", ()):
                setattr(module, _LOADER, self._load)
        load_state_dict = nn.Module.load_state_dict

        def load_unless_empty(module: nn.Module, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
            if Weights.stood_in and not any(isinstance(value, torch.Tensor) for value in state_dict.values()):
                return load_state_dict(module, module.state_dict())
            return load_state_dict(module, state_dict, *args, **kwargs)

        nn.Module.load_state_dict = load_unless_empty  # type: ignore[assignment, method-assign]

    def _load(self, url: str | Sequence[str], *_: Any, file_name: str | None = None, **options: Any) -> Any:
        addresses = [url] if isinstance(url, str) else url
        for name in filter(
            None, (file_name, *(Path(address.partition("?")[0]).name for address in addresses))
        ):
            if self._folder and (path := Path(self._folder, name)).is_file():
                return torch.load(path, options.get("map_location"), weights_only=True)
        Weights.stood_in += 1
        return _NoWeights()
