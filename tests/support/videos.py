"""Test videos: frames from a seed, and files that PyAV encodes from them."""

import io
import tempfile
from fractions import Fraction

import av
import numpy as np

from tests.support.pictures import picture

LOSSLESS = {"codec": "libx264rgb", "pixel_format": "rgb24", "options": {"qp": "0"}}


def moving_frames(count, width=64, height=48, seed=0):
    """A picture that scrolls, so that no two frames are alike."""
    wide = np.asarray(picture(width + count, height, seed))
    return np.stack([wide[:, n : n + width] for n in range(count)])


def encode(
    frames,
    fps=10,
    container="mp4",
    codec="libx264",
    pixel_format="yuv420p",
    options=None,
    muxing=None,
    times=None,
    prepare=lambda stream: None,
):
    """`times` are in milliseconds, for a rate that varies."""
    file = tempfile.NamedTemporaryFile()  # noqa: SIM115 (faststart opens it again, by its name)
    with av.open(file.name, "w", format=container, options=muxing) as output:
        stream = output.add_stream(codec, Fraction(fps).limit_denominator(1001), options=options)
        stream.height, stream.width = frames[0].shape[:2]
        stream.pix_fmt = pixel_format
        if times:
            stream.codec_context.time_base = Fraction(1, 1000)
        prepare(stream)
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame.pts = times[number] if times else number
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    with file:
        return file.read()


def decode_all(content):
    with av.open(io.BytesIO(content)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


def write_repeated(path, content, times):
    """A long file, made without encoding: the packets of `content`, `times` over."""
    with av.open(io.BytesIO(content)) as source, av.open(str(path), "w") as output:
        given = source.streams.video[0]
        stream = output.add_stream_from_template(given)
        packets = [packet for packet in source.demux(given) if packet.size]
        length = sum(packet.duration for packet in packets)
        for turn in range(times):
            for packet in packets:
                copy = av.Packet(bytes(packet))
                copy.pts = packet.pts + turn * length
                copy.dts = packet.dts + turn * length
                copy.duration = packet.duration
                copy.time_base = packet.time_base
                copy.is_keyframe = packet.is_keyframe
                copy.stream = stream
                output.mux(copy)
