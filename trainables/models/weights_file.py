"""Reading of a user's `weights` file. The file is rejected unless it contains every tensor of the backbone."""

import argparse
import pickle
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from trainables.errors import InputError
from trainables.storage.array_dict import filter_by_prefix

State = dict[str, Tensor]

CONTAINER_KEYS = ("state_dict_ema", "model_ema", "state_dict", "model")  # in timm's order of preference
WRAPPER_PREFIXES = re.compile(r"^(_orig_mod\.|module\.)+")  # of torch.compile and DataParallel
# Copies of the trained network that MoCo, BYOL and similar methods keep beside it.
MOMENTUM_COPIES = re.compile(r"(^|\.)(encoder_k|momentum_encoder|momentum_backbone|backbone_momentum)\.")
MIN_TENSORS = 10  # a prefix with fewer tensors is not tested


def read_state(path: Path) -> State:
    """Return the file's tensors under dotted names. No code in a pickle is run."""
    content: Any
    try:
        if path.suffix == ".safetensors":
            content = load_file(path)
        else:
            with torch.serialization.safe_globals([argparse.Namespace]):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, SafetensorError, RuntimeError, EOFError, KeyError) as error:
        raise InputError(
            f"weights is {path}, which is damaged or contains Python objects other than tensors; save only the "
            "network's state_dict(), with torch.save or safetensors"
        ) from error
    if isinstance(content, Mapping):
        content = next((content[key] for key in CONTAINER_KEYS if content.get(key) is not None), content)
    return {WRAPPER_PREFIXES.sub("", name): tensor for name, tensor in _flatten_tensors(content, "")}


def find_backbone_prefix(path: Path, load_network: Callable[[State], nn.Module]) -> str:
    """Return the prefix of the names under which `path` contains every tensor that `load_network` needs."""
    state = read_state(path)
    if not (problem := _describe_incomplete_load(state, load_network)):
        return ""
    prefixes = [
        prefix
        for prefix in _list_prefixes(state)
        if not MOMENTUM_COPIES.search(prefix)
        and not _describe_incomplete_load(filter_by_prefix(prefix, state), load_network)
    ]
    if len(prefixes) > 1:
        raise InputError(
            f"weights is {path}, which contains the backbone {len(prefixes)} times, under "
            f"{' and '.join(prefixes)}; save the one to use in a separate file"
        )
    if not prefixes:
        raise InputError(f"weights is {path}, which does not contain the complete backbone under any prefix: {problem}")
    return prefixes[0]


def _flatten_tensors(content: object, name: str) -> Iterator[tuple[str, Tensor]]:
    if isinstance(content, Tensor):
        yield name.removesuffix("."), content
    elif isinstance(content, Mapping):
        for key, value in content.items():
            yield from _flatten_tensors(value, f"{name}{key}.")


def _list_prefixes(state: State) -> list[str]:
    """Return the prefixes of up to three components that cover a large fraction of the tensors.

    The list is short because testing a prefix builds a network.
    """
    prefixes = [name[: match.end()] for name in state for match in list(re.finditer(r"\.", name))[:3]]
    min_count = max(MIN_TENSORS, len(state) // 8)
    return [prefix for prefix, count in Counter(prefixes).items() if count >= min_count]


def _describe_incomplete_load(state: State, load_network: Callable[[State], nn.Module]) -> str | None:
    """Return why `load_network` cannot load every tensor from `state`, or None if it can.

    timm renames and resizes tensors, loads them with strict=False and returns only the network, so the missing names
    are recorded by patching `load_state_dict`.
    """
    missing_names: list[str] = []
    load_state_dict = nn.Module.load_state_dict

    def record_missing_names(module: nn.Module, *arguments: Any, **options: Any) -> Any:
        result = load_state_dict(module, *arguments, **options)
        missing_names.extend(name for name in result.missing_keys if not name.endswith("num_batches_tracked"))
        return result

    if not state:
        return "it contains no tensors"
    try:
        with mock.patch.object(nn.Module, "load_state_dict", record_missing_names):
            load_network(state)
    except Exception as error:  # torch and each of timm's checkpoint filters raise different types
        return " ".join(str(error).split())[:300]
    if missing_names:
        return f"{len(missing_names)} tensors are missing, such as {', '.join(missing_names[:3])}"
    return None
