"""Lowering a PyTorch module to an ExecuTorch program, once, into the cache."""

import json
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from spanbench.agents.executorch.reader import layers_file
from spanbench.agents.pytorch.exportable import Exportable, exportable, layer_paths
from spanbench.agents.pytorch.module import weights_dtype
from spanbench.conf.choices import Delegate
from spanbench.errors import InputError, one_line
from spanbench.models.artifact import Artifact
from spanbench.models.conversion import Conversion
from spanbench.store.cache import cached_folder, fingerprint

_FILE_NAME = "model.pte"
_EXPORT_VERSION = 2


def export_program(artifact: Artifact, conversion: Conversion) -> Artifact:
    """Return the model as a program for batches up to the largest that the run will make.

    ExecuTorch plans memory for the largest input, so each largest size needs its own program.
    """
    delegate = Delegate.parse(conversion.options.get("delegate", Delegate.XNNPACK))
    largest = artifact.batch_size or min(
        conversion.max_batch_size, artifact.max_batch_size or conversion.max_batch_size
    )
    model = exportable(artifact, conversion.dtype, conversion.sample, largest)
    key = fingerprint(_EXPORT_VERSION, version("executorch"), delegate, model.key)
    shapes = _free_axes(artifact, largest)
    folder = cached_folder(
        "executorch", key, lambda new: _export(model, shapes, delegate, new / _FILE_NAME)
    )
    return replace(
        artifact,
        format="pte",
        path=str(folder / _FILE_NAME),
        entry="",
        dtype=weights_dtype(model.module) or artifact.input_dtype,
    )


def _export(model: Exportable, shapes: object, delegate: Delegate, path: Path) -> None:
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    try:
        graph = torch.export.export(model.module, model.example, dynamic_shapes=(shapes,))
        partitioners = [XnnpackPartitioner()] if delegate is Delegate.XNNPACK else []
        program = to_edge_transform_and_lower(graph, partitioner=partitioners).to_executorch()
    except Exception as error:
        raise InputError(
            f"this model cannot be exported to ExecuTorch ({one_line(error, limit=200)}); "
            "export it yourself and give the .pte file, or use --backend pytorch"
        ) from error
    with path.open("wb") as file:
        program.write_to_file(file)
    layers_file(path).write_text(json.dumps(_layers_by_instruction(program)), encoding="utf-8")


def _free_axes(artifact: Artifact, batch_size: int) -> tuple[dict[int, Any], ...]:
    batch = batch_size if artifact.batch_size else (1, batch_size)
    return tuple(
        {
            number: torch.export.Dim.AUTO(min=axis[0], max=axis[1])
            for number, axis in enumerate(spec.with_batch(batch))
            if isinstance(axis, tuple) and axis[0] < axis[1]
        }
        for spec in artifact.inputs
    )


def _layers_by_instruction(program: Any) -> dict[int, list[str]]:
    """Return each instruction's layers. A delegate's call covers many nodes, so it has none."""
    # After lowering, a node's debug handle is the number of its instruction.
    return {
        node.meta["debug_handle"]: layer_paths(path for path, _ in stack.values())
        for node in program.exported_program().graph.nodes
        if "debug_handle" in node.meta and (stack := node.meta.get("nn_module_stack"))
    }
