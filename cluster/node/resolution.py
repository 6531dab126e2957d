"""A model's files on several nodes: one commit for all, or folders that are the same."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import ray
from ray.experimental import internal_kv

from foveate.cluster.node.client import NAMESPACE, NodeClient
from foveate.cluster.ray_utils import describe_node, live_nodes
from foveate.models.errors import ModelError
from foveate.models.files import FileRequest, ModelFiles, is_folder, resolve_files


def absolute_model_path(model: str) -> str:
    """A relative path means this process's folder, which a driver does not share."""
    return str(Path(model).expanduser().absolute()) if is_folder(model) else model


def resolve_on_local_node(nodes: NodeClient, request: FileRequest) -> ModelFiles:
    """Whichever engine of a Ray job comes first settles what a name means for all the others."""
    if is_folder(request.model):
        return _resolve_folder(nodes, request)
    first = _recall(_commit_key(request, request.model))
    commits = {**({request.model: first} if first else {}), **request.commits}
    while True:
        files = _resolve(nodes, [nodes.local_node], replace(request, commits=commits))[0]
        commits = {
            name: _settle(_commit_key(request, name), commit)
            for name, commit in files.commits.items()
        }
        if commits == files.commits:
            return files


def resolve_for_ranks(
    nodes: NodeClient, wanted: Sequence[str], request: FileRequest, home: ModelFiles
) -> dict[str, ModelFiles]:
    if home.has_weights and set(wanted) == {nodes.local_node}:
        return {nodes.local_node: home}
    distinct = list(dict.fromkeys(wanted))
    resolved = _resolve(nodes, distinct, replace(request, commits=home.commits))
    copies = dict(zip(distinct, resolved, strict=True))
    for node, files in copies.items():
        check_same(request.model, node, files, nodes.local_node, home)
        check_same(request.model, node, files, distinct[0], resolved[0])
    return copies


def check_same(model: str, node: str, files: ModelFiles, other: str, theirs: ModelFiles) -> None:
    """A node that runs no rank need not have the weights."""
    names = files.digests.keys() | theirs.digests.keys()
    if not (files.has_weights and theirs.has_weights):
        names = {name for name in names if not name.endswith(".safetensors")}
    if differing := sorted(n for n in names if files.digests.get(n) != theirs.digests.get(n)):
        raise ModelError(
            f"{model} on {describe_node(node)} differs from the one on {describe_node(other)}, in "
            f"{', '.join(differing)}: copy the same folder to every node, or use a hub id."
        )


def _resolve(nodes: NodeClient, wanted: Sequence[str], request: FileRequest) -> list[ModelFiles]:
    return nodes.run(wanted, f"fetch {request.model}", resolve_files, request)


def _resolve_folder(nodes: NodeClient, request: FileRequest) -> ModelFiles:
    """The first node is asked again, since the folder may have been replaced on all of them."""
    (files,) = _resolve(nodes, [nodes.local_node], request)
    first = _settle(f"folder:{request.model}", nodes.local_node)
    if first != nodes.local_node and first in live_nodes():
        (outcome,) = nodes.outcomes([first], f"read {request.model}", resolve_files, request)
        if outcome.error is None:
            check_same(request.model, nodes.local_node, files, first, outcome.value)
    return files


def _commit_key(request: FileRequest, repository: str) -> str:
    revision = request.revision if repository == request.model else None
    return f"commit:{repository}@{revision or 'main'}"


def _settle(key: str, value: str) -> str:
    internal_kv._internal_kv_put(_in_job(key), value, overwrite=False, namespace=NAMESPACE)
    return _recall(key) or value


def _recall(key: str) -> str | None:
    stored = internal_kv._internal_kv_get(_in_job(key), namespace=NAMESPACE)
    return None if stored is None else str(stored.decode())


def _in_job(key: str) -> bytes:
    """Not for the cluster's life, or a branch could never move on."""
    return f"{ray.get_runtime_context().get_job_id()}:{key}".encode(errors="backslashreplace")
