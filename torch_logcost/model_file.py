"""The model file: a unit's `state_dict` in safetensors, with what it takes to read new rows as metadata."""

import hashlib
import json
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from ._files import replacing
from .tabular.schema import Classes, Column, Schema

if TYPE_CHECKING:
    from .modules import LogisticUnit
    from .training.result import FitResult

FORMAT_VERSION = 2
_VERSION_1_FIELDS = ("columns", "target", "positive_class", "negative_class", "positions")


class Model(NamedTuple):
    state: dict[str, np.ndarray]
    schema: Schema
    status: str | None  # how the fit ended; version 1 did not say

    @classmethod
    def of(cls, result: "FitResult", schema: Schema) -> "Model":
        state = {name: values.cpu().double().numpy() for name, values in result.unit.state_dict().items()}
        return cls(state, schema, str(result.status))


def _checksum(state: dict[str, np.ndarray], metadata: dict[str, str], version: int) -> str:
    described: dict[str, object]
    if version == 1:
        described = {key: metadata[key] for key in _VERSION_1_FIELDS}
    else:
        described = {key: value for key, value in metadata.items() if key != "sha256"}
        described["tensors"] = {name: [str(values.dtype), values.shape] for name, values in state.items()}
    text = json.dumps(described, sort_keys=True).encode()
    return hashlib.sha256(text + b"".join(state[name].tobytes() for name in sorted(state))).hexdigest()


def write_model(path: Path, model: Model) -> None:
    state, schema, status = model
    columns = [
        {key: value for key, value in column._asdict().items() if value is not None} for column in schema.columns
    ]
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "status": str(status),
        "target": schema.target,
        "positive_class": schema.classes.positive,
        "negative_class": schema.classes.negative,
        "against_rest": json.dumps(schema.classes.against_rest),
        "columns": json.dumps(columns, separators=(",", ":")),
        "positions": json.dumps(schema.positions),
        "missing": json.dumps(schema.missing),
        "trials": json.dumps(schema.trials),
        "offset": json.dumps(schema.offset),
    }
    with replacing(path) as stream:
        stream.write(save(state, metadata | {"sha256": _checksum(state, metadata, FORMAT_VERSION)}))


def read_model(path: str | Path) -> Model:
    Path(path).open("rb").close()  # Python's own error names the file and the cause
    try:
        with safe_open(path, "numpy") as file:
            metadata = file.metadata() or {}
            version = int(metadata["format_version"])
            if version <= FORMAT_VERSION:
                state = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118  (not a dict)
                if metadata["sha256"] != _checksum(state, metadata, version):
                    raise ValueError("its checksum does not match")
                schema = _schema(metadata)
                labels = state["weight"].shape[:-1][:1] if "weight" in state and version > 1 else ()
                shapes = {"weight": (*labels, len(schema.feature_names)), "bias": labels}
                if "weight" not in state or any(v.shape != shapes.get(k) or v.dtype != float for k, v in state.items()):
                    raise ValueError("its tensors do not match its columns")
                return Model(state, schema, metadata.get("status"))
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path} is damaged, or is not a torch-logcost model: {cause}") from error
    raise ValueError(f"{path} has format version {version}, newer than {FORMAT_VERSION}; upgrade torch-logcost")


def _schema(metadata: dict[str, str]) -> Schema:
    against_rest, missing, trials, offset = (
        json.loads(metadata.get(key, "null")) for key in ("against_rest", "missing", "trials", "offset")
    )
    return Schema(
        columns=[Column(**column) for column in json.loads(metadata["columns"])],
        target=metadata["target"],
        classes=Classes(metadata["positive_class"], metadata["negative_class"], bool(against_rest)),
        positions=json.loads(metadata["positions"]),
        missing=missing,
        trials=trials,
        offset=offset,
    )


def save_model(result: "FitResult", path: str | Path) -> None:
    """Saves a fit for `load_model` and `torch-logcost predict`. A file that is there is replaced whole, or not at all.

    Args:
        result: from `fit`. A fit to a data frame keeps its columns' names and levels; one to a matrix, their positions.
        path: the file to write.

    >>> save_model(fit([[1], [2], [3], [4]], [0, 1, 0, 1]), "model.safetensors")
    """
    if not hasattr(result, "unit"):
        raise TypeError(f"save_model takes the result of fit, and then a path, but was given a {type(result).__name__}")
    schema = result.unit.schema or Schema.unnamed(result.unit.in_features, Classes(), result._was_sparse)
    write_model(Path(path), Model.of(result, schema))


def load_model(path: str | Path) -> "LogisticUnit":
    """Opens a model file of this release or any earlier one.

    Args:
        path: what `save_model` or `torch-logcost train --out` wrote.

    Returns:
        The unit, in float64. It takes raw data frames.

    >>> save_model(fit([[1], [2], [3], [4]], [0, 1, 0, 1]), "model.safetensors")
    >>> load_model("model.safetensors").predict([[4]])
    tensor([1.], dtype=torch.float64)
    """
    import torch  # here, because `torch-logcost predict` does without it

    from .modules import LogisticUnit

    state, schema, _ = read_model(path)
    return LogisticUnit.from_parameters(
        **{name: torch.from_numpy(values) for name, values in state.items()}
    ).with_schema(schema)
