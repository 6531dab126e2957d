import contextlib

import pytest

from foveate import LLM
from tests.support.checkpoints.idefics3 import SMOLVLM, save_tiny_checkpoint
from tests.support.doctags import GRANITE_DOCLING, TINY_PAGE, save_reciting_checkpoint
from tests.support.server import Server
from tests.support.tool_templates import save_agent_checkpoint


@pytest.fixture(scope="package")
def long_context(tmp_path_factory):
    """A tiny model whose context is long enough for an answer to take a minute."""
    return save_tiny_checkpoint(
        tmp_path_factory.mktemp("long_context"), max_position_embeddings=2**16
    )


@pytest.fixture(scope="package")
def long_context_llm(long_context):
    with LLM(long_context, dtype="float32") as llm:
        yield llm


@pytest.fixture(scope="package")
def media_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("media")


@pytest.fixture(scope="package")
def server(request, tmp_path_factory, long_context, checkpoint_of, media_folder, adapters):
    """The shared server. It also serves SmolVLM, if available, for tests that use `smolvlm`."""
    models = [
        {
            "model": str(long_context),
            "served_model_name": ["tiny", "org/alias"],
            "allowed_local_media_path": str(media_folder),
            "kv_cache_memory_bytes": 2**25,
            "mm_processor_cache_gb": 0.001,
            "lora_modules": [f"{name}={one.folder}" for name, one in adapters.items()],
            "num_threads": 1,
        },
        {
            "model": str(checkpoint_of("phi3_vision")),
            "served_model_name": "phi",
            "tensor_parallel_size": 2,
        },
        {
            "model": str(save_reciting_checkpoint(tmp_path_factory.mktemp("doctags"), TINY_PAGE)),
            "served_model_name": GRANITE_DOCLING,
            "kv_cache_memory_bytes": 2**22,
            "num_threads": 1,
        },
        {
            "model": str(save_agent_checkpoint(tmp_path_factory.mktemp("agent"))),
            "served_model_name": "agent",
            "kv_cache_memory_bytes": 2**22,
            "num_threads": 1,
        },
    ]
    with contextlib.suppress(pytest.skip.Exception):
        request.getfixturevalue("smolvlm")
        models.append(SMOLVLM)
    settings = {
        "models": models,
        "allowed_media_networks": ["127.0.0.2/32"],
        "allowed_origins": ["https://app.example"],
    }
    folder = tmp_path_factory.mktemp("server")
    with Server(folder, "--dtype", "float32", settings=settings) as server:
        yield server
