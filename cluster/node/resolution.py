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
    """The same for the model, its adapters and the folder that they are downloaded to."""
    modules = {key: absolute_model_path(path) for key, path in (options.lora_modules or {}).items()}
    cache = options.download_dir
    if cache and not cache.startswith("~"):  # each node has its own home
        cache = str(Path(cache).absolute())
    model = absolute_model_path(options.model)
    return replace(options, model=model, lora_modules=modules or None, download_dir=cache)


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
    pinned = pins.setdefault(_commit_key(request.model, request.revision), None)
    commits = {**({request.model: pinned} if pinned else {}), **request.commits}
    while True:
        request = replace(request, commits=commits)
        (files,) = _resolve(nodes, [nodes.local_node], request)
        commits = pin_commits(pins, request, files)
        if commits == files.commits:
            break
    if is_folder(request.model):
        _check_folder(nodes, pins, replace(request, commits=commits), files)
    return files


def pin_commits(pins: Pins, request: FileRequest, files: ModelFiles) -> dict[str, str]:
    """Pins the commits of `files` that have no pin yet, and returns the pins by repository."""
    revisions = dict([files.base_model] if files.base_model else [])
    revisions[request.model] = request.revision
    return {
        name: pins.setdefault(_commit_key(name, revisions.get(name)), commit) or commit
        for name, commit in files.commits.items()
    }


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


def _check_folder(nodes: NodeClient, pins: Pins, request: FileRequest, files: ModelFiles) -> None:
    """Compares the folder with the one on the first node that used it.

    That node reads it again, since the folder may have been replaced on all nodes.
    """
    first = pins.setdefault(f"folder:{request.model}", nodes.local_node)
    if first and first != nodes.local_node and first in live_nodes():
        (result,) = nodes.try_run([first], f"read {request.model}", resolve_files, request)
        if result.error is None:
            check_same(request.model, nodes.local_node, files, first, result.value)


def _commit_key(repository: str, revision: str | None) -> str:
    return f"commit:{repository}@{revision or 'main'}"
