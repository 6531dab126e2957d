"""Videos in `foveate ask`, in a batch job and in Ray Data's predictor answer as in `LLM`."""

import json
import tarfile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from typer.testing import CliRunner

from foveate import LLM, LLMImagePredictor, SamplingParams
from foveate.cli import app
from foveate.cli.report import report
from foveate.cluster.batch.dry_run import estimate
from tests.support.jobs import PROMPT, column_by_id, run, run_in_process, spec_of
from tests.support.pictures import encoded, picture
from tests.support.video_cases import save_checkpoint
from tests.support.videos import encode, moving_frames
from tests.support.web import WebServer

FRAMES = moving_frames(30)
CLIP = encode(FRAMES)
FRAME_FILES = [encoded(Image.fromarray(frame)) for frame in FRAMES[:2]]
PNG = encoded(picture(50, 40))
SAMPLING = {"max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_checkpoint("qwen2_5_vl", tmp_path_factory.mktemp("qwen"))


@pytest.fixture(scope="module")
def expected(model):
    """The prompt's length and the answer."""
    parts = {"clip": {"video": CLIP}, "frames": {"video": FRAME_FILES}, "image": {"image": PNG}}
    chats = [[{"role": "user", "content": [part, PROMPT]}] for part in parts.values()]
    with LLM(model) as llm:
        outputs = llm.chat(chats, SamplingParams(temperature=0, **SAMPLING), use_tqdm=False)
    return {
        name: (len(output.prompt_token_ids), output.outputs[0].text)
        for name, output in zip(parts, outputs, strict=True)
    }


@pytest.fixture
def mixed(tmp_path):
    (tmp_path / "in").mkdir()
    for name, content in {"a.png": PNG, "b.MP4": CLIP, "c.mp4": CLIP[:500]}.items():
        (tmp_path / "in" / name).write_bytes(content)
    return tmp_path / "in"


def answers(table):
    columns = (table[name].to_pylist() for name in ("prompt_tokens", "generated_text"))
    return list(zip(*columns, strict=True))


def job_answers(model, given, output, **options):
    run_in_process(spec_of(model, given, output, sampling=SAMPLING, **options))
    return answers(pq.read_table(output).sort_by("id"))


def test_ask_knows_a_video_by_its_content(model, expected, tmp_path):
    (tmp_path / "clip").write_bytes(CLIP)
    flags = ["--model", str(model), "--prompt", PROMPT, "--max-tokens", "4", "--ignore-eos"]
    result = CliRunner().invoke(app, ["ask", str(tmp_path / "clip"), *flags])
    assert result.stdout == expected["clip"][1].lstrip() + "\n"


def test_a_folder_of_images_and_videos(model, expected, mixed, tmp_path):
    output = tmp_path / "out"
    counted = estimate(spec_of(model, mixed, output), lambda _: None)
    assert counted.prompt_tokens == expected["image"][0] + expected["clip"][0]
    assert job_answers(model, mixed, output) == [expected["image"], expected["clip"], (0, None)]
    assert "damaged" in column_by_id(output, "error")[f"{mixed}/c.mp4"]
    report(str(output), str(tmp_path / "report.html"))
    assert (tmp_path / "report.html").read_text().count("data:image/jpeg") == 2


def test_manifests_and_shards(model, expected, mixed, tmp_path):
    for number, content in enumerate(FRAME_FILES):
        (tmp_path / f"{number}.png").write_bytes(content)
    with WebServer({"clip": CLIP}) as web:
        videos = ["in/b.MP4", f"{web.url}/clip", ["0.png", "1.png"]]
        nested = {"type": "video_url", "video_url": {"url": "in/b.MP4"}}
        messages = [{"role": "user", "content": [nested, {"type": "text", "text": PROMPT}]}]
        turns = [{"from": "human", "value": f"<video>\n{PROMPT}"}, {"from": "gpt", "value": "No"}]
        manifests = {
            "column": [{"video": video, "prompt": PROMPT} for video in videos],
            "messages": [{"messages": messages}],
            "sharegpt": [{"video": "in/b.MP4", "conversations": turns}],
            "openai": [{"custom_id": "a", "body": {"messages": messages}}],
        }
        for name, rows in manifests.items():
            path = tmp_path / f"{name}.jsonl"
            path.write_text("".join(json.dumps({"id": n} | r) + "\n" for n, r in enumerate(rows)))
            wanted = [expected[form] for form in ("clip", "clip", "frames")[: len(rows)]]
            assert job_answers(model, path, tmp_path / name, prompt=None) == wanted, name
    with tarfile.open(tmp_path / "shard.tar", "w") as shard:
        for file, name in (("b.MP4", "0.mp4"), ("b.MP4", "1.mp4"), ("a.png", "1.png")):
            shard.add(mixed / file, name)
    wanted = [expected["clip"], expected["image"]]
    assert job_answers(model, tmp_path / "shard.tar", tmp_path / "shard") == wanted


def test_a_model_without_video_skips_the_videos_of_a_folder(tiny, mixed, tmp_path, caplog):
    assert run(spec_of(tiny, mixed, tmp_path / "out")).asked == [f"{mixed}/a.png"]
    assert "video files are skipped" in caplog.text
    with pytest.raises(ValueError, match="Idefics3ForConditionalGeneration, takes no video"):
        run(spec_of(tiny, mixed / "*.mp4", tmp_path / "other"))


def test_a_job_that_began_before_video_goes_on_without_it(model, mixed, tmp_path):
    output = tmp_path / "out"
    run(spec_of(model, mixed, output, limit=1))
    record = json.loads((output / "_foveate.json").read_text())
    del record["detects_videos"]
    (output / "_foveate.json").write_text(json.dumps(record))
    for name in ("d.png", "e.png"):
        (mixed / name).write_bytes(PNG)
        assert run(spec_of(model, mixed, output)).asked == [f"{mixed}/{name}"]


def test_the_predictor(model, expected, mixed):
    predictor = LLMImagePredictor(str(model), prompt=PROMPT, sampling_params=SAMPLING)
    clip, frames, image = expected.values()
    for batch, wanted in [
        (pa.table({"bytes": [CLIP, PNG, CLIP[:500]]}), [clip, image, (0, None)]),
        (pa.table({"path": [str(mixed / "b.MP4")]}), [clip]),
        (pa.table({"video": [FRAME_FILES, [CLIP], None]}), [frames, clip, (0, None)]),
        ({"video": FRAMES[None, :2]}, [frames]),
    ]:
        assert answers(predictor(batch)) == wanted
