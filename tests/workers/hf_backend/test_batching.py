"""On the transformers backend, an answer does not depend on the other requests."""

from foveate import LLM
from tests.support import architectures
from tests.support.answers import check_together


def test_a_model_that_numbers_its_images_across_a_batch(tmp_path):
    tiny = architectures.build("hunyuan_vl", tmp_path)
    case = next(case for case in architectures.questions() if case.images)
    with LLM(tmp_path, dtype="float32") as llm:
        check_together(llm, [tiny.answer(case, 4)] * 3)
