"""Reading video files: the right frames from any container, and every limit and fault."""

import io
import subprocess
import sys

import av
import numpy as np
import pytest
import torch
from PIL import Image

from foveate.processors import cost
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.media.cache import MediaCache
from foveate.processors.media.resize import resize_frame
from foveate.processors.media.sources import ImageLimits
from foveate.processors.media.video.container import VideoFile
from foveate.processors.media.video.videos import open_video
from tests.support.pictures import encoded, picture
from tests.support.videos import LOSSLESS, decode_all, encode, moving_frames, write_repeated
from tests.support.web import WebServer

FRAMES = moving_frames(50)
B_FRAMES = {"x264-params": "keyint=12:min-keyint=12:scenecut=0:bframes=3:b-adapt=0"}
OPEN_GROUPS = {"x264-params": B_FRAMES["x264-params"] + ":open-gop=1"}
FAST_START = {"movflags": "faststart"}


def opened(source, **limits):
    return open_video(source, ImageLimits(**limits), MediaCache(0))


def read_all(source, **limits):
    video = opened(source, **limits)
    return list(video.frames(range(video.count)))


@pytest.fixture(scope="module")
def clip():
    return encode(FRAMES, options=B_FRAMES, muxing=FAST_START)


@pytest.mark.parametrize(
    "how",
    [
        {"options": B_FRAMES},
        {"options": OPEN_GROUPS},
        {"options": {"x264-params": "keyint=12:intra-refresh=1"}},
        {"options": B_FRAMES, "muxing": {"movflags": "frag_keyframe+empty_moov"}},
        {"options": B_FRAMES, "container": "matroska"},
        {"options": B_FRAMES, "container": "mpegts"},
        {"options": B_FRAMES, "container": "avi"},
        {"options": B_FRAMES, "container": "flv"},
        {
            "codec": "libx265",
            "container": "mov",
            "pixel_format": "yuv420p10le",
            "options": {"x265-params": "keyint=12:log-level=none", "preset": "ultrafast"},
        },
        {"codec": "libvpx-vp9", "container": "webm", "options": {"g": "12", "cpu-used": "8"}},
        {"codec": "libvpx", "container": "webm", "options": {"g": "12"}},
        pytest.param({"codec": "libsvtav1", "options": {"g": "12"}}, marks=pytest.mark.slow),
        {"codec": "mpeg4", "container": "avi", "options": {"bf": "2"}},
        {"codec": "mpeg2video", "container": "mpeg", "fps": 25, "options": {"bf": "2"}},
        {"codec": "prores", "container": "mov", "pixel_format": "yuv422p10le"},
        {"codec": "mjpeg", "container": "avi", "pixel_format": "yuvj420p"},
        {"codec": "mpeg4", "container": "3gp"},
        {"codec": "libvpx", "container": "ogg"},
        {"codec": "wmv2", "container": "asf"},
        {"codec": "gif", "container": "gif", "pixel_format": "rgb8"},
    ],
    ids=str,
)
def test_chosen_frames_equal_those_of_a_whole_decode(how):
    content = encode(FRAMES, **how)
    expected = decode_all(content)
    video = opened(content)
    assert (video.count, video.size, video.fps) == (50, (64, 48), how.get("fps", 10))
    for numbers in ([0], [49], [10, 11, 12, 23, 35, 47], range(1, 50, 7), range(50)):
        frames = list(video.frames(list(numbers)))
        assert np.array_equal(frames, [expected[number] for number in numbers]), numbers


@pytest.mark.parametrize("options", [B_FRAMES, OPEN_GROUPS])
def test_only_the_packets_that_lead_to_a_frame_are_decoded(options, monkeypatch):
    """Every other packet is overwritten, and no fallback may decode from the start."""
    content = bytearray(encode(FRAMES, options=options))
    expected = decode_all(content)
    with av.open(io.BytesIO(content)) as container:
        packets = [(packet.pos, packet.size) for packet in container.demux(video=0) if packet.size]
    for start, size in packets[8:20]:
        content[start + 8 : start + size] = b"\x55" * (size - 8)
    monkeypatch.delattr(VideoFile, "_from_start")
    frames = list(opened(content).frames([2, 30, 47]))
    assert np.array_equal(frames, [expected[2], expected[30], expected[47]])


def test_frames_that_an_edit_list_cuts_out_are_not_counted(clip):
    file = io.BytesIO()
    with av.open(io.BytesIO(clip)) as source, av.open(file, "w", format="mp4") as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in (packet for packet in source.demux(video=0) if packet.size):
            packet.pts -= 5 * packet.duration
            packet.dts -= 5 * packet.duration
            packet.stream = stream
            output.mux(packet)
    assert np.array_equal(read_all(file.getvalue()), decode_all(clip)[5:])


def test_a_rate_that_varies_gives_its_mean():
    times = [*range(0, 1000, 25), *range(1000, 5000, 400)]
    video = opened(encode(FRAMES, 40, "matroska", times=times))
    assert video.count == 50
    assert video.duration == pytest.approx(4.7, abs=0.1)


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
@pytest.mark.parametrize("mirrors", [False, True])
def test_a_phone_video_is_turned_upright(degrees, mirrors):
    """The display matrix turns counter-clockwise, and then mirrors."""

    def prepare(stream):
        stream.set_display_rotation(degrees, hflip=mirrors)

    content = encode(FRAMES[:2], prepare=prepare, **LOSSLESS)
    expected = np.rot90(FRAMES[:2], degrees // 90, (1, 2))[:, :, :: -1 if mirrors else 1]
    assert opened(content).size == expected.shape[2:0:-1]
    assert np.array_equal(read_all(content), expected)


@pytest.mark.parametrize("container", ["mp4", "mpegts"])
def test_pixels_that_are_not_square_are_stretched(container):
    content = encode(FRAMES[:5], container=container, options={"x264-params": "sar=3/2"})
    assert opened(content).size == (96, 48)


@pytest.mark.parametrize(
    ("limits", "option"),
    [
        ({"video_bytes": 1000}, "max_video_bytes"),
        ({"video_pixels": 64 * 48 - 1}, "max_video_pixels"),
        ({"video_seconds": 4.9}, "max_video_seconds"),
        ({"video_decode_seconds": 1e-9}, "max_video_decode_seconds"),
        ({"memory_bytes": 10_000}, "image_memory_bytes"),
    ],
)
def test_limits(clip, limits, option):
    read_all(clip, video_pixels=64 * 48, video_seconds=5, max_bytes=1)
    with pytest.raises(RequestError, match=option) as raised:
        read_all(clip, **limits)
    assert raised.value.code is ErrorCode.VIDEO_TOO_LARGE


@pytest.mark.parametrize("limits", [{"video_pixels": 100}, {"video_decode_seconds": 1e-9}])
def test_limits_hold_for_a_list_of_frames(limits):
    with pytest.raises(RequestError, match=f"max_{next(iter(limits))}"):
        read_all(FRAMES, **limits)


def test_float_frames_share_one_value_of_white():
    """qwen-vl-utils gives floats up to 255, and a clip may fade in from black."""
    frames = np.stack([FRAMES[0] // 128, FRAMES[0]])
    floats = frames.astype(np.float32)
    for given in (floats, [*floats], torch.from_numpy(floats).permute(0, 3, 1, 2), floats / 255):
        assert np.array_equal(read_all(given), frames)


def test_limits_hold_for_a_file_that_states_nothing_or_grows():
    small = encode(FRAMES, container="mpegts")
    large = encode(moving_frames(2, 640, 480), container="mpegts")
    with pytest.raises(RequestError, match="max_video_seconds"):
        opened(small, video_seconds=3)
    assert len(read_all(small + large)) == 52
    with pytest.raises(RequestError, match="max_video_pixels"):
        read_all(small + large, video_pixels=10_000)


def test_an_aborted_request_stops_reading(clip):
    video = opened(clip)
    with cost.CostMeter(1, lambda: True).running(), pytest.raises(cost.Interrupted):
        list(video.frames([49]))


def sound_only():
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as output:
        stream = output.add_stream("aac", 8000)
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        output.mux(stream.encode(frame) + stream.encode())
    return file.getvalue()


def test_damaged_files_are_refused(clip):
    matroska = encode(FRAMES, container="matroska")
    middle = len(clip) // 2
    contents = {
        "empty": b"",
        "a malformed data URL": "data:video/mp4;base64,*",
        "a header alone": clip[:40],
        "cut off": clip[: len(clip) * 3 // 4],
        "cut off before its index": encode(FRAMES)[:3000],
        "a cut Matroska": matroska[: len(matroska) * 3 // 4],
        "overwritten": clip[:middle] + bytes(len(clip) // 4) + clip[middle + len(clip) // 4 :],
        "an image": encoded(picture(8, 8)),
        "sound": sound_only(),
    }
    for name, content in contents.items():
        with pytest.raises(RequestError) as raised:
            read_all(content)
            pytest.fail(name)
        assert raised.value.code is ErrorCode.INVALID_VIDEO, name


def test_a_file_that_names_others_is_never_followed(clip, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    segment = encode(FRAMES, container="mpegts")
    (tmp_path / "inner.ts").write_bytes(segment)
    with WebServer({"inner.ts": segment}) as web:
        playlist = "#EXTM3U\n#EXT-X-TARGETDURATION:5\n#EXTINF:5,\n{}\n#EXT-X-ENDLIST\n"
        concat = "ffconcat version 1.0\nfile inner.ts\n"
        texts = {
            "remote.m3u8": playlist.format(f"{web.url}/inner.ts"),
            "local.m3u8": playlist.format("inner.ts"),
            "concat.mp4": concat,
            "dash.mpd": f"<MPD><Period><BaseURL>{web.url}/inner.ts</BaseURL></Period></MPD>",
            "disguised.mp4": f"####ftypisom\n{concat}",
        }
        for name, text in texts.items():
            (tmp_path / name).write_text(text)
            with pytest.raises(RequestError, match=r"never followed|damaged"):
                opened(name)
        with pytest.raises(RequestError, match="check the path"):
            opened("concat:inner.ts|inner.ts")
        assert not web.hits
    with av.open("concat.mp4") as unguarded:  # FFmpeg by itself does follow it
        assert next(unguarded.decode(video=0)).width == 64


@pytest.mark.parametrize("size", [(31, 20), (100, 33), (64, 200), (200, 48)])
@pytest.mark.parametrize("method", ["bilinear", "bicubic"])
def test_a_frame_is_resized_as_torch_resizes_8_bit_pixels(size, method):
    given = torch.from_numpy(FRAMES[:1]).permute(0, 3, 1, 2)
    expected = torch.nn.functional.interpolate(given, size[::-1], mode=method, antialias=True)
    resized = resize_frame(FRAMES[0], size, Image.Resampling[method.upper()])
    assert np.array_equal(resized, expected[0].permute(1, 2, 0))


_PEAK = """
import sys
from foveate.processors.media.cache import MediaCache
from foveate.processors.media.sources import ImageLimits
from foveate.processors.media.video.videos import open_video

video = open_video(sys.argv[1], ImageLimits(), MediaCache(0))
frames = sum(1 for _ in video.frames(range(3, video.count, video.count // int(sys.argv[2]))))
status = open("/proc/self/status").read()
print(video.count, frames, status.partition("VmHWM:")[2].split()[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_ten_minutes_of_1080p_take_no_more_memory_than_ten_seconds(tmp_path):
    second = encode(moving_frames(30, 1920, 1080), 30, options={"preset": "veryfast", "b": "3M"})
    peaks = {}
    for seconds, wanted in ((10, 10), (600, 64)):
        path = tmp_path / "long.mp4"
        write_repeated(path, second, seconds)
        command = [sys.executable, "-c", _PEAK, path, str(wanted)]
        count, frames, kilobytes = map(int, subprocess.check_output(command).split())
        assert (count, frames >= wanted) == (30 * seconds, True)
        peaks[seconds] = kilobytes * 1024
        print(f"{seconds} s, {path.stat().st_size:,} bytes: a peak of {peaks[seconds]:,} bytes")
    assert path.stat().st_size > 100e6
    assert peaks[600] < peaks[10] + 20e6
    path.unlink()
