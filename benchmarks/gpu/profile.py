"""torch's profile of decode steps and of a step with images: a trace, and the costliest kernels."""

import itertools

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

from benchmarks.gpu.models import checkpoint
from benchmarks.gpu.runner import Context, file_name
from benchmarks.gpu.speed import LocalEngine, image_requests, text_requests, work_of
from foveate import LLM

_STEPS = 24
_IMAGES = 4
_KERNELS_SHOWN = 8


def profile(context: Context, model: str) -> None:
    work = work_of(context)
    steps = min(_STEPS, work.new_tokens)
    runs = {f"decode at {n}": (lambda n=n: text_requests(n), steps) for n in work.sequences}
    runs["images"] = (lambda: image_requests(work, _IMAGES), 1)
    folder = context.results.folder / "profiles"
    folder.mkdir(exist_ok=True)
    activities = [ProfilerActivity.CPU, *([] if context.rehearsal else [ProfilerActivity.CUDA])]
    on_device = DeviceType.CPU if context.rehearsal else DeviceType.CUDA
    # The engine launches its steps from a thread of its own.
    config = torch.profiler._ExperimentalConfig(profile_all_threads=True)
    with LLM(checkpoint(context, model), device=str(context.device), max_num_seqs=256) as llm:
        engine = LocalEngine(llm)
        for name, (make_requests, tokens) in runs.items():
            engine.answer(make_requests(), tokens)
            requests = make_requests()
            with torch.profiler.profile(activities=activities, experimental_config=config) as trace:
                seconds = engine.answer(requests, tokens).seconds
            trace.export_chrome_trace(str(folder / f"{file_name(name)}.json.gz"))
            times = {
                event.key: (event.self_device_time_total or event.self_cpu_time_total) / 1e6
                for event in trace.key_averages()
                if event.device_type == on_device
            }
            busy = sum(times.values())
            row = {"Run": name, "ms": seconds * 1000, "Device busy": f"{busy / seconds:.0%}"}
            context.report(f"Profiles of {model}", row)
            costliest = sorted(times.items(), key=lambda item: -item[1])
            for kernel, own in itertools.islice(costliest, _KERNELS_SHOWN):
                row = {"Run": name, "Kernel": kernel[:70], "Share": f"{own / busy:.0%}"}
                context.report(f"The costliest kernels of {model}", row)
