"""The memory plan, against published shapes, loaded models, and described devices."""

import gzip
import json
import math
import os
import re
import shutil
import subprocess
import sys
import weakref
from dataclasses import replace
from unittest.mock import ANY

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from foveate import LLM, ModelError
from foveate.models.families.loader import load_model, read_model_config
from foveate.models.files import resolve_files
from foveate.models.footprint import bytes_held
from foveate.models.kernels.cpu.memory import Arena
from foveate.models.kernels.cpu.ops import CpuKernels
from foveate.models.kernels.reference import Kernels
from foveate.models.loading.checkpoint import Checkpoint
from foveate.models.loading.weights import SafetensorsFiles
from foveate.models.parallel import TPGroup
from foveate.workers.config.options import GIB, EngineOptions
from foveate.workers.loading import RankInfo, load_runner
from foveate.workers.memory import hardware, machine
from foveate.workers.memory.estimate import NativeMemoryEstimator
from foveate.workers.memory.hardware import Hardware
from foveate.workers.memory.plan import smallest_plan
from foveate.workers.plan_report import PlanReport
from tests.support.answers import greedy
from tests.support.checkpoints.recipes import CARRIED, NAMES, SHARED, load_cases, needs_shared, read
from tests.support.hub import StandInHub
from tests.support.remote import edit

ROOMY = Hardware.container(64 * GIB)
PHI3_KV_BYTES = 32 * 2 * 3072 * 2  # layers, keys and values, width, bfloat16


def planned(model, device, /, **options):
    return PlanReport(EngineOptions.parse({"model": model, **options}), device)


@pytest.fixture(scope="module")
def phi3(tmp_path_factory):
    """Configs of the real size, and no weights."""
    folder = tmp_path_factory.mktemp("phi3") / "model"
    shutil.copytree(CARRIED / "phi3_vision/checkpoint", folder)
    sizes = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 32}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 32, "vocab_size": 32064}
    edit(folder / "config.json", vision_config=None, rope_scaling=None, **sizes)
    return folder


@needs_shared
@pytest.mark.parametrize("name", [*NAMES, "llava_next/published/34b"])
def test_weights_are_the_published_tensors_that_are_used(name):
    folder = SHARED / (name if "/" in name else f"{name}/published")
    folder = folder / "mistral-7b" if name == "llava_next" else folder
    if (folder / "tensors.json").is_file():
        shapes = read(folder / "tensors.json")["tensors"]
    else:
        shapes = json.loads(gzip.decompress((folder / "tensors.json.gz").read_bytes()))
    unused = r"attn_pool" if "deepseek" in name else r"encoder\.layers\.23" * ("h2o" not in name)
    sizes = {n: math.prod(s) for n, s in shapes.items() if not (unused and re.search(unused, n))}
    found = planned(folder, Hardware.gpu(141 * GIB))
    assert found.plan.weight_bytes == pytest.approx(2 * sum(sizes.values()), rel=1e-3)


@pytest.mark.parametrize("name", NAMES)
def test_planned_weights_and_kv_are_what_a_rank_holds(checkpoint_of, name):
    checkpoint = Checkpoint(checkpoint_of(name))
    config = read_model_config(checkpoint)
    source = SafetensorsFiles(checkpoint.weight_paths())
    estimator = NativeMemoryEstimator(checkpoint)
    for dtype, quantization, tp_group in (
        (torch.float32, None, TPGroup()),
        (torch.bfloat16, "int8", TPGroup(1, 2)),
    ):
        model = load_model(
            config, source, Kernels(torch.device("cpu"), dtype), tp_group, quantization
        )
        options = EngineOptions.parse({"dtype": dtype, "quantization": quantization})
        estimate = estimator.estimate(options, Hardware.gpu(GIB), tp_group)
        assert estimate.footprint.weights == bytes_held(model)
        assert 35 * estimate.kv_bytes_per_token == bytes_held(model.decoder.allocate_cache(7, 5))


def test_a_cpu_keeps_weights_as_the_files_store_them(checkpoint_of, tmp_path, phi3):
    folder = shutil.copytree(checkpoint_of("llava_next"), tmp_path / "model")
    edit(folder / "config.json", torch_dtype="float32", dtype="float32")
    checkpoint = Checkpoint(folder)
    model = load_model(
        read_model_config(checkpoint),
        SafetensorsFiles(checkpoint.weight_paths()),
        CpuKernels(1),
        TPGroup(),
    )
    in_16_bits = planned(folder, ROOMY).plan.weight_bytes
    assert 0.6 * bytes_held(model) < in_16_bits <= bytes_held(model)  # tiny panels are padded
    (folder / "model.safetensors").unlink()  # so the config's dtype is used
    assert planned(folder, ROOMY).plan.weight_bytes > 1.8 * in_16_bits  # norms were float32
    plain = planned(phi3, replace(ROOMY, has_extension=False)).plan.weight_bytes
    assert plain > 1.9 * planned(phi3, ROOMY).plan.weight_bytes


class PeakBytes(TorchDispatchMode):
    """Records the peak size of the tensors created in this mode, plus the kernels' arenas."""

    def __init__(self, pooled):
        super().__init__()
        self.peak = 0
        self._alive = weakref.WeakSet()
        self._pooled = pooled

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        def storages(values):
            return {t.untyped_storage() for t in tree_leaves(values) if torch.is_tensor(t)}

        result = func(*args, **(kwargs or {}))
        self._alive |= storages(result) - storages((args, kwargs))
        held = sum(storage.nbytes() for storage in self._alive) + sum(self._pooled.values())
        self.peak = max(self.peak, held)
        return result


@pytest.mark.parametrize("name", ["phi3_vision", "deepseek_vl2_small", "h2ovl_800m"])
def test_planned_activations_cover_a_full_step(checkpoint_of, name, monkeypatch):
    options = {"device": "cpu", "max_num_seqs": 1, "max_num_batched_tiles": 2}
    case = max(load_cases(CARRIED / name), key=lambda case: len(case.prompt_token_ids))
    with LLM(checkpoint_of(name), **options) as llm:
        runner = llm._engine.core.executor
        peaks = []
        launch = runner.launch
        take = Arena.take
        pooled = weakref.WeakKeyDictionary()

        def counted(regions, size):
            pooled[regions] = pooled.get(regions, 0) + size
            return take(regions, size)

        def watched(step):
            with PeakBytes(pooled) as watch:
                results = launch(step)
            peaks.append(watch.peak)
            return results

        monkeypatch.setattr(runner, "launch", watched)
        monkeypatch.setattr(Arena, "take", counted)
        llm.generate([case.prompt, {"prompt_token_ids": [9] * 1024}], greedy(1))
    plan = planned(checkpoint_of(name), ROOMY, **options).plan
    assert max(peaks) <= plan.activation_bytes <= 2 * max(peaks)


@pytest.mark.parametrize("gib", [6, 7, 8, 12, 24, 40])
def test_the_default_context_is_the_longest_that_fits(phi3, gib):
    card = Hardware.gpu(gib * GIB)
    plan = planned(phi3, card, quantization="int8").plan
    assert plan.fits and plan.kv_bytes_per_token == PHI3_KV_BYTES
    assert 0 <= 0.92 * gib * GIB - plan.total_bytes < 16 * PHI3_KV_BYTES
    assert plan.max_model_len * PHI3_KV_BYTES == plan.kv_cache_bytes
    # A user can have more only in place of the prefill and tower graphs.
    longest = plan.max_supported_len
    assert (longest > plan.max_model_len) == bool(plan.graph_step.tokens)
    for more in (0, 1):
        asked = planned(phi3, card, quantization="int8", max_model_len=longest + more)
        assert (asked.plan.fits, asked.plan.max_model_len) == (not more, longest)


def test_defaults_shrink_on_a_small_card_and_given_values_do_not(phi3):
    small, large = (planned(phi3, Hardware.gpu(n * GIB), quantization="int8").plan for n in (6, 80))
    assert (large.step, large.tile_cache_bytes) == ((8192, 32, 1), GIB // 4) and large.graph_bytes
    assert small.step < large.step and small.tile_cache_bytes < GIB // 4 and not small.graph_bytes
    given = {"max_num_batched_tokens": 3000, "mm_processor_cache_gb": 0.5, "enforce_eager": False}
    plan = planned(phi3, Hardware.gpu(6 * GIB), quantization="int8", **given).plan
    assert (plan.fits, plan.step.tokens, plan.tile_cache_bytes) == (False, 3000, GIB // 2)
    assert plan.graph_bytes


@pytest.mark.parametrize(
    ("gib", "options", "advised"),
    [
        (8, {}, {"quantization": "int8"}),
        (8, {}, {"tensor_parallel_size": 2}),
        (8, {"max_model_len": 16000}, {"tensor_parallel_size": 4}),
        (8, {"max_model_len": 16000}, {"quantization": "int8", "max_model_len": ANY}),
        (16, {"dtype": "float32"}, {"dtype": "bfloat16"}),
        (24, {"kv_cache_memory_bytes": 20 * GIB}, {"kv_cache_memory_bytes": None}),
        (24, {"max_num_batched_tokens": 10**6}, {"max_num_batched_tokens": None}),
        (24, {"gpu_memory_utilization": 0.3}, {"gpu_memory_utilization": 0.92}),
        (24, {"gpu_share": 0.25}, {"gpu_share": 0.5}),
    ],
    ids=str,
)
def test_every_suggestion_fits(phi3, gib, options, advised):
    card = Hardware.gpu(gib * GIB)
    found = planned(phi3, card, **options)
    assert not found.plan.fits and advised in [
        suggestion.options for suggestion in found.suggestions
    ]
    for suggestion in found.suggestions:
        plan = planned(phi3, card, **options | suggestion.options).plan
        assert (plan.fits, plan.max_model_len) == (True, suggestion.max_model_len)


def test_prefill_graphs_take_only_spare_memory(phi3):
    large, medium, small = (planned(phi3, Hardware.gpu(n * GIB)).plan for n in (80, 24, 12))
    assert large.graph_step == large.step
    assert 0 < medium.graph_step.tokens < medium.step.tokens and medium.max_model_len >= 32768
    assert small.graph_step.tokens == 0 < small.graph_bytes
    longest = planned(phi3, Hardware.gpu(24 * GIB), max_model_len=medium.max_supported_len).plan
    assert longest.fits and longest.graph_step.tokens == 0


def test_on_ray_a_cpu_cache_leaves_memory_for_other_workers(phi3):
    alone, shared = (planned(phi3, replace(ROOMY, shares_host=n)).plan for n in (False, True))
    assert shared.max_model_len == pytest.approx(alone.max_model_len / 2, abs=16)
    on_ray = replace(ROOMY, shares_host=True)
    assert planned(phi3, on_ray, max_model_len=alone.max_model_len).plan.fits


def test_unequal_ranks_follow_the_smallest_plan(phi3):
    large, small = (planned(phi3, Hardware.gpu(n * GIB)).plan for n in (80, 11))
    assert smallest_plan([large, small]) == small != large
    # With a sliding window, a rank with more blocks and a larger step can have less context.
    assert smallest_plan([replace(large, max_model_len=9), small]).max_model_len == 9


def test_a_share_of_a_gpu_gives_the_same_budget_in_any_start_order(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))

    def budget(share, used_by_others, used_here=0):
        free = 80 * GIB - GIB // 2 - used_by_others - used_here
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (free, 80 * GIB))
        for name in ("memory_reserved", "memory_allocated"):
            monkeypatch.setattr(torch.cuda, name, lambda _: used_here)
        card = Hardware.measure(options := EngineOptions(gpu_share=share))
        assert card.dtype(options) == torch.float16
        return card.budget(options)

    assert budget(0.25, 0) == budget(0.25, 60 * GIB) == int(0.92 * 20 * GIB)
    assert budget(0.75, 0) == budget(0.75, 20 * GIB) == int(0.92 * 60 * GIB)
    assert budget(None, 50 * GIB) == 30 * GIB
    assert budget(0.25, 0, used_here=10 * GIB) < 11 * GIB  # the share caps the whole process


@pytest.mark.parametrize(
    ("groups", "files"),
    [
        ("0::/", {"memory.max": GIB, "memory.stat": "anon 300\nfile 9000\nshmem 20"}),
        (
            "0::/job/step",
            {"job/step/memory.max": "max", "job/memory.max": GIB, "job/memory.stat": "anon 320"},
        ),
        (
            "4:memory:/docker/abc\n0::/",
            {"memory/memory.limit_in_bytes": GIB, "memory/memory.stat": "rss 1\ntotal_rss 320"},
        ),
    ],
    ids=["container", "nested", "version 1"],
)
def test_a_container_s_limit_less_what_its_processes_use(groups, files, tmp_path, monkeypatch):
    for name, content in (files | {"cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_PROCESS_CGROUPS", tmp_path / "cgroup")
    assert machine.available_memory() == GIB - 320


@pytest.fixture
def free_memory(monkeypatch):
    def leave(size):
        monkeypatch.setattr(hardware, "available_memory", lambda: size)
        monkeypatch.setattr(hardware, "resident_memory", lambda: 0)

    return leave


def test_the_engine_follows_the_plan(checkpoint_of, free_memory, caplog):
    folder = checkpoint_of("phi3_vision")
    free_memory(size := 730_000_000 + 20 * 2**20)
    plan = planned(folder, Hardware.container(size)).plan
    assert 1024 < plan.max_model_len < 131072
    with LLM(folder, device="cpu") as llm:
        config = llm._engine.core.scheduler.config
        assert (config.blocks, config.max_tokens) == (plan.blocks, plan.step.tokens)
        assert config.tile_cache_bytes == plan.tile_cache_bytes < GIB // 4
        assert llm.generate("Hi", greedy(2))[0].error is None
    assert f"max_model_len is {plan.max_model_len}," in caplog.text
    with pytest.raises(ModelError, match=rf"would work: max_model_len={plan.max_model_len}\b"):
        LLM(folder, device="cpu", max_model_len=131072)


def test_on_ray_the_cache_shrinks_if_others_loaded_meanwhile(checkpoint_of, monkeypatch):
    options = EngineOptions(model=str(checkpoint_of("phi3_vision")), device="cpu")
    readings = iter([64 * GIB, GIB])
    monkeypatch.setattr(hardware, "available_memory", lambda: next(readings))
    monkeypatch.setattr(hardware, "resident_memory", lambda: 0)
    _, loaded = load_runner(options, resolve_files(options.file_request), RankInfo(on_ray=True))
    assert 0 < loaded.plan.kv_cache_bytes < GIB // 4


@pytest.mark.parametrize("backend", ["native", "transformers"])
def test_weights_that_cannot_fit_are_refused_before_they_are_read(tiny_copy, free_memory, backend):
    text = read(tiny_copy / "config.json")["text_config"]
    sizes = {"hidden_size": 4608, "intermediate_size": 16384, "num_hidden_layers": 20}
    edit(tiny_copy / "config.json", text_config=text | sizes)  # which these weights do not match
    free_memory(7 * GIB)
    with pytest.raises(ModelError, match=r"does not fit.*\(weights \d+\.\d\d GiB.*has 6\.44 GiB"):
        LLM(tiny_copy, device="cpu", model_impl=backend)


def test_the_transformers_backend_counts_what_transformers_loads(tiny, tiny_reference):
    plan = planned(tiny, ROOMY, model_impl="transformers").plan
    assert plan.weight_bytes == 4 * tiny_reference.model.num_parameters()
    assert plan.kv_bytes_per_token == planned(tiny, ROOMY).plan.kv_bytes_per_token


def test_no_weights_are_downloaded_for_a_model_that_cannot_fit(tiny_copy, tmp_path):
    text = read(tiny_copy / "config.json")["text_config"]
    edit(tiny_copy / "config.json", text_config=text | {"intermediate_size": 2**34})
    script = (
        "import sys, foveate\n"
        "try: foveate.LLM('acme/huge', device='cpu')\n"
        "except foveate.ModelError as error: print(error, 'torch._dynamo' in sys.modules)"
    )
    with StandInHub() as hub:
        hub.publish("acme/huge", tiny_copy)
        kept = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        variables = kept | {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "cache")}
        done = subprocess.run(
            [sys.executable, "-c", script], env=variables, capture_output=True, text=True
        )
    assert "acme/huge does not fit" in done.stdout and "No option" in done.stdout
    assert hub.downloads["acme/huge", "config.json"] == 1
    assert hub.downloads["acme/huge", "model.safetensors"] == 0
    assert done.stdout.endswith("False\n")  # torch's compiler would add a second to every start
