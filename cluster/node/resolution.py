"""Resolves a model's files on several nodes, to one commit or to identical folders."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from foveate.cluster.node.client import NodeClient
from foveate.cluster.node.pins import Pins
from foveate.cluster.ray_utils import describe_node, live_nodes
from foveate.models.errors import ModelError
from foveate.models.files import FileRequest, ModelFiles, is_folder, resolve_files
from foveate.workers.config.options import EngineOptions


def absolute_model_path(model: str) -> str:
    """Makes a folder's path absolute, since a node driver has another working directory."""
    return str(Path(model).expanduser().absolute()) if is_folder(model) else model


def with_absolute_models(options: EngineOptions) -> EngineOptions:
    """The same for the model and its adapters."""
    modules = {key: absolute_model_path(path) for key, path in (options.lora_modules or {}).items()}
    return replace(options, model=absolute_model_path(options.model), lora_modules=modules or None)


def resolve_for_engine(nodes: NodeClient, request: FileRequest) -> ModelFiles:
    """An adapter gets a client of its own, since any thread may ask for one at any time."""
    if request.part != "adapter":
        return resolve_on_local_node(nodes, request)
    with NodeClient() as own:
        return resolve_on_local_node(
            own, replace(request, model=absolute_model_path(request.model))
        )


def resolve_on_local_node(nodes: NodeClient, request: FileRequest) -> ModelFiles:
    """The first engine of a job or deployment to resolve a model pins its commits for the rest."""
    pins = Pins()
    if is_folder(request.model):
        return _resolve_folder(nodes, request, pins)
    pinned = pins.setdefault(_commit_key(request, request.model), None)
    commits = {**({request.model: pinned} if pinned else {}), **request.commits}
    while True:
        (files,) = _resolve(nodes, [nodes.local_node], replace(request, commits=commits))
        commits = {
            repository: pins.setdefault(_commit_key(request, repository), commit) or commit
            for repository, commit in files.commits.items()
        }
        if commits == files.commits:
            return files


def resolve_for_ranks(
    nodes: NodeClient, rank_nodes: Sequence[str], request: FileRequest, local: ModelFiles
) -> dict[str, ModelFiles]:
    """Returns the files on each rank's node, after checking them against the engine's `local`."""
    distinct = list(dict.fromkeys(rank_nodes))
    if local.has_weights and distinct == [nodes.local_node]:
        return {nodes.local_node: local}
    resolved = _resolve(nodes, distinct, replace(request, commits=local.commits))
    files_by_node = dict(zip(distinct, resolved, strict=True))
    for node, files in files_by_node.items():
        check_same(request.model, node, files, nodes.local_node, local)
        check_same(request.model, node, files, distinct[0], resolved[0])
    return files_by_node


def check_same(
    model: str, node: str, files: ModelFiles, other_node: str, other: ModelFiles
) -> None:
    """Raises if two nodes' files differ. A node that runs no rank may lack the weights."""
    names = files.digests.keys() | other.digests.keys()
    if not (files.has_weights and other.has_weights):
        names = {name for name in names if not name.endswith(".safetensors")}
    if differing := [name for name in names if files.digests.get(name) != other.digests.get(name)]:
        raise ModelError(
            f"{model} on {describe_node(node)} differs from the one on "
            f"{describe_node(other_node)}, in {', '.join(sorted(differing))}: copy the same folder "
            "to every node, or use a hub id."
        )


def _resolve(nodes: NodeClient, node_ids: Sequence[str], request: FileRequest) -> list[ModelFiles]:
    return nodes.run(node_ids, f"fetch {request.model}", resolve_files, request)


def _resolve_folder(nodes: NodeClient, request: FileRequest, pins: Pins) -> ModelFiles:
    """Compares the folder with the one on the first node that used it.

    That node reads it again, since the folder may have been replaced on all nodes.
    """
    (files,) = _resolve(nodes, [nodes.local_node], request)
    first = pins.setdefault(f"folder:{request.model}", nodes.local_node)
    if first and first != nodes.local_node and first in live_nodes():
        (result,) = nodes.try_run([first], f"read {request.model}", resolve_files, request)
        if result.error is None:
            check_same(request.model, nodes.local_node, files, first, result.value)
    return files


def _commit_key(request: FileRequest, repository: str) -> str:
    revision = request.revision if repository == request.model else None
    return f"commit:{repository}@{revision or 'main'}"
