"""The model file: a unit's `state_dict` in safetensors, with what it takes to read new rows as metadata."""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ._files import replacing
from .tabular.schema import Column, Schema

if TYPE_CHECKING:
    from .modules import LogisticUnit

FORMAT_VERSION = 1


def _checksum(state: dict[str, np.ndarray], metadata: dict[str, str]) -> str:
    described = json.dumps({key: metadata[key] for key in Schema._fields}, sort_keys=True).encode()
    return hashlib.sha256(described + b"".join(state[name].tobytes() for name in sorted(state))).hexdigest()


def write_model(path: Path, state: dict[str, np.ndarray], schema: Schema) -> None:
    metadata = {
        **schema._asdict(),
        "format_version": str(FORMAT_VERSION),
        "columns": json.dumps([column._asdict() for column in schema.columns], separators=(",", ":")),
        "positions": json.dumps(schema.positions),
    }
    with replacing(path) as stream:
        stream.write(save(state, metadata | {"sha256": _checksum(state, metadata)}))


def read_model(path: str | Path) -> tuple[dict[str, np.ndarray], Schema]:
    Path(path).open("rb").close()  # Python's own error names the file and the cause
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            version = int(metadata["format_version"])
            if version <= FORMAT_VERSION:
                state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (not a dict)
                if metadata["sha256"] != _checksum(state, metadata):
                    raise ValueError("its checksum does not match")
                columns = [Column(**column) for column in json.loads(metadata["columns"])]
                classes = metadata["positive_class"], metadata["negative_class"]
                schema = Schema(columns, metadata["target"], *classes, json.loads(metadata["positions"]))
                if state["weight"].shape != (len(schema.feature_names),):
                    raise ValueError("its weights do not match its columns")
                return state, schema
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged, or is not a torch-logcost model: {cause}") from error
    raise ValueError(f"{path} has format version {version}, newer than {FORMAT_VERSION}; upgrade torch-logcost")


def load_model(path: str | Path) -> "LogisticUnit":
    """The unit that `torch-logcost train --out` saved, with `feature_names` and `positive_class` set on it."""
    import torch  # here, because `torch-logcost predict` does without it

    from .modules import LogisticUnit

    state, schema = read_model(path)
    unit = LogisticUnit.from_parameters(**{name: torch.from_numpy(values) for name, values in state.items()})
    vars(unit).update(feature_names=schema.feature_names, positive_class=schema.positive_class)
    return unit
