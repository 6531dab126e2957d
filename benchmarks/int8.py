"""int8 against float32 on the real SmolVLM: how often the top token is the same."""

from importlib.resources import files
from typing import Any, NamedTuple

from PIL import Image

from foveate import LLM, SamplingParams

NEW_TOKENS = 64
# Photographs, scans, drawings and textures that come with scikit-image.
_IMAGES = (
    *("astronaut.png", "brick.png", "camera.png", "cell.png", "chelsea.png", "clock_motion.png"),
    *("coffee.png", "coins.png", "color.png", "grass.png", "horse.png", "hubble_deep_field.jpg"),
    *("ihc.png", "logo.png", "moon.png", "motorcycle_left.png", "page.png", "retina.jpg"),
    *("rocket.jpg", "text.png"),
)
_QUESTIONS = (
    "Describe this image in detail.",
    "What colours and shapes stand out, and where are they?",
    "Where might this picture come from? Explain why.",
)
_TILINGS = ({"size": {"longest_edge": 1024}}, *[{"do_image_splitting": False}] * 3)


class Agreement(NamedTuple):
    prompts: int
    positions: int
    same: int


def prompts() -> list[dict[str, Any]]:
    made = []
    for number, name in enumerate(_IMAGES):
        with (files("skimage") / "data" / name).open("rb") as file:
            image = Image.open(file).convert("RGB")
        made += [
            {
                "prompt": f"<|im_start|>User:<image>{question}<end_of_utterance>\nAssistant:",
                "multi_modal_data": {"image": image},
                "mm_processor_kwargs": _TILINGS[number % len(_TILINGS)],
            }
            for question in _QUESTIONS
        ]
    return made


def teacher_forced(teacher: LLM, student: LLM, asked: list[dict[str, Any]]) -> Agreement:
    """The student answers greedily. Where it differs, it continues from the teacher's token."""
    taught = teacher.generate(asked, SamplingParams(temperature=0, max_tokens=NEW_TOKENS))
    answers = [list(output.outputs[0].token_ids) for output in taught]
    given = dict.fromkeys(range(len(asked)), 0)  # tokens of each answer that are settled
    same = 0
    while given:
        resumed = [
            {key: value for key, value in asked[n].items() if key != "prompt"}
            | {"prompt_token_ids": taught[n].prompt_token_ids + answers[n][:count]}
            for n, count in given.items()
        ]
        params = [
            SamplingParams(temperature=0, max_tokens=len(answers[n]) - count, ignore_eos=True)
            for n, count in given.items()
        ]
        for n, output in zip(list(given), student.generate(resumed, params), strict=True):
            pairs = zip(output.outputs[0].token_ids, answers[n][given[n] :], strict=True)
            agreed = [*(own == taught for own, taught in pairs), False].index(False)
            same = same + agreed
            given[n] = given[n] + agreed + 1
        given = {n: count for n, count in given.items() if count < len(answers[n])}
    return Agreement(len(asked), sum(map(len, answers)), same)


def agreement() -> Agreement:
    with LLM(dtype="float32") as exact, LLM(dtype="float32", quantization="int8") as rounded:
        return teacher_forced(exact, rounded, prompts())


if __name__ == "__main__":
    found = agreement()
    print(
        f"Over {found.prompts} prompts, the top token was the same at {found.same} of "
        f"{found.positions} positions: {found.same / found.positions:.1%}."
    )
