"""Each engine behind one call: images and questions in, greedy token ids out."""

from typing import Any, Protocol

from PIL import Image

from benchmarks.client import Client, data_url, question

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_ONE_TILE_AT_MOST = 127  # prompt tokens


class Contender(Protocol):
    def prepare(self, image: Image.Image) -> Any:
        """The form in which its caller would hold an image. This is not timed."""
        return image

    def answer(
        self, images: list[Any], questions: list[str], new_tokens: int, split: bool
    ) -> list[list[int]]: ...


def _prompt(question: str) -> str:
    return f"<|im_start|>User:<image>{question}<end_of_utterance>\nAssistant:"


class Foveate(Contender):
    def __init__(self, threads: int) -> None:
        from foveate import LLM

        self._llm = LLM(MODEL, device="cpu", dtype="float32", num_threads=threads)

    def answer(
        self, images: list[Image.Image], questions: list[str], new_tokens: int, split: bool
    ) -> list[list[int]]:
        from foveate import SamplingParams

        outputs = self._llm.generate(
            [
                {"prompt": _prompt(question), "multi_modal_data": {"image": image}}
                for image, question in zip(images, questions, strict=True)
            ],
            SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True),
            use_tqdm=False,
            mm_processor_kwargs={"do_image_splitting": split},
        )
        return [output.outputs[0].token_ids for output in outputs]


class Transformers(Contender):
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
        inputs = self._processor(
            text=[_prompt(question) for question in questions],
            images=[[image] for image in images],
            do_image_splitting=split,
            return_tensors="pt",
        )
        tokens = self._model.generate(**inputs, do_sample=False, max_new_tokens=new_tokens)
        return list(tokens[:, inputs["input_ids"].shape[1] :].tolist())


class Endpoint(Contender):
    """Any OpenAI server that runs the model. Where it gives no token ids, each is -1."""

    def __init__(self, url: str, stream: bool = False, file_format: str = "PNG") -> None:
        """As PNG, the pixels are those that the other engines get."""
        self._client, self._stream, self._file_format = Client(url), stream, file_format

    def prepare(self, image: Image.Image) -> str:
        return data_url(image, self._file_format)

    def answer(
        self, images: list[str], questions: list[str], new_tokens: int, split: bool
    ) -> list[list[int]]:
        extra = {"return_token_ids": True, "mm_processor_kwargs": {"do_image_splitting": split}}
        pairs = zip(images, questions, strict=True)
        timings = self._client.send(
            [question(*p, new_tokens, self._stream, **extra) for p in pairs], len(images)
        )
        for timing in timings:
            if timing.error:
                raise RuntimeError(f"The endpoint failed. {timing.error}")
            if (timing.prompt_tokens > _ONE_TILE_AT_MOST) != split:
                raise RuntimeError(
                    f"The endpoint made {timing.prompt_tokens} prompt tokens of the image, so it "
                    "does other work: set its tiling, and run only the --workloads that suit it."
                )
        return [timing.token_ids or [-1] * timing.tokens for timing in timings]


ENGINES = {"foveate": Foveate, "transformers": Transformers}
