"""Each engine behind one call: images and questions in, greedy token ids out.

OpenVINO needs an environment of its own, so each engine imports what it needs when it starts.
"""

from typing import Any, Protocol

from PIL import Image

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# Foveate's engine options in each mode that a CPU has.
MODES: dict[str, dict[str, str]] = {
    "float32": {},
    "w8a8": {"quantization": "w8a8"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "bfloat16": {"dtype": "bfloat16"},
}
_ONE_TILE_AT_MOST = 127  # prompt tokens


class DifferentTiling(RuntimeError):
    """A peer tiles the image in another way, so its time is not comparable."""


class Engine(Protocol):
    def prepare(self, image: Image.Image) -> Any:
        """Converts an image to the engine's input format. This is not timed."""
        return image

    def answer(
        self, images: list[Any], questions: list[str], new_tokens: int, split: bool
    ) -> list[list[int]]:
        """`images` has one for each question, or is empty."""

    def tower_seconds(self) -> float:
        """Total time in the vision tower so far, or 0 if the engine does not report it."""
        return 0.0


def _prompts(questions: list[str], images: list[Any]) -> list[str]:
    tag = "<image>" if images else " "
    return [f"<|im_start|>User:{tag}{text}<end_of_utterance>\nAssistant:" for text in questions]


def _check_tiling(prompt_tokens: int, split: bool) -> None:
    if (prompt_tokens > _ONE_TILE_AT_MOST) != split:
        raise DifferentTiling(f"It made {prompt_tokens} prompt tokens of the image.")


class Foveate(Engine):
    def __init__(self, threads: int, mode: str = "float32") -> None:
        from foveate import LLM

        options = {"dtype": "float32"} | MODES[mode]
        self._llm = LLM(MODEL, device="cpu", num_threads=threads, **options)

    def tower_seconds(self) -> float:
        return self._llm._engine.stats().values["encoder_seconds"]

    def answer(
        self, images: list[Image.Image], questions: list[str], new_tokens: int, split: bool
    ) -> list[list[int]]:
        from foveate import SamplingParams

        outputs = self._llm.generate(
            [
                {"prompt": prompt, "multi_modal_data": {"image": images[n : n + 1]}}
                for n, prompt in enumerate(_prompts(questions, images))
            ],
            SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True),
            use_tqdm=False,
            mm_processor_kwargs={"do_image_splitting": split},
        )
        return [output.outputs[0].token_ids for output in outputs]


class Transformers(Engine):
    def __init__(self, threads: int) -> None:
        import torch
        from transformers import AutoModelForImageTextToText, AutoProcessor, logging

        logging.set_verbosity_error()
        logging.disable_progress_bar()
        torch.set_num_threads(threads)
        self._processor = AutoProcessor.from_pretrained(MODEL, backend="pil")
        self._model: Any = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
        self._model.generation_config.eos_token_id = None

    def answer(
        self, images: list[Image.Image], questions: list[str], new_tokens: int, split: bool
    ) -> list[list[int]]:
        self._processor.image_processor.do_image_splitting = split  # release 4 drops the keyword
        inputs = self._processor(
            text=_prompts(questions, images),
            images=[[image] for image in images] or None,
            return_tensors="pt",
        )
        _check_tiling(inputs["input_ids"].shape[1], split)
        tokens = self._model.generate(**inputs, do_sample=False, max_new_tokens=new_tokens)
        return list(tokens[:, inputs["input_ids"].shape[1] :].tolist())


class OpenVino(Transformers):
    def __init__(self, threads: int, folder: str) -> None:
        from optimum.intel import OVModelForVisualCausalLM
        from transformers import AutoProcessor, logging

        logging.set_verbosity_error()
        settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
        self._processor = AutoProcessor.from_pretrained(folder)
        self._model = OVModelForVisualCausalLM.from_pretrained(folder, ov_config=settings)
        self._model.generation_config.eos_token_id = None


class Endpoint(Engine):
    """Any OpenAI server that runs the model. Where it gives no token ids, each is -1."""

    def __init__(self, url: str, stream: bool = False, file_format: str = "PNG") -> None:
        """PNG gives the server the same pixels as the other engines."""
        from benchmarks.support.client import Client

        self._client = Client(url)
        self._stream = stream
        self._file_format = file_format

    def prepare(self, image: Image.Image) -> str:
        from benchmarks.support.client import data_url

        return data_url(image, self._file_format)

    def answer(
        self, images: list[str], questions: list[str], new_tokens: int, split: bool
    ) -> list[list[int]]:
        from benchmarks.support.client import question

        extra = {"return_token_ids": True, "mm_processor_kwargs": {"do_image_splitting": split}}
        pairs = zip(images or [None] * len(questions), questions, strict=True)
        timings = self._client.send(
            [question(*p, new_tokens, self._stream, **extra) for p in pairs], len(questions)
        )
        for timing in timings:
            if timing.error:
                raise RuntimeError(f"The endpoint failed. {timing.error}")
            _check_tiling(timing.prompt_tokens, split)
        return [timing.token_ids or [-1] * timing.tokens for timing in timings]


def start_engine(name: str, threads: int) -> Engine:
    """Takes an engine's name, the URL of a server, or the folder of an OpenVINO export."""
    if name == "transformers":
        return Transformers(threads)
    if (mode := name.removeprefix("foveate-")) in MODES:
        return Foveate(threads, mode)
    return Endpoint(name) if "://" in name else OpenVino(threads, name)
