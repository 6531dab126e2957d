"""Reads a video file with PyAV: indexes its frames without decoding, then decodes a chosen few.

Memory does not grow with the video's length, beyond a few numbers for each frame.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from numpy.typing import NDArray

from foveate.processors import cost
from foveate.processors.errors import ErrorCode, RequestError
from foveate.processors.layout import Pixels
from foveate.processors.media.decoding.geometry import square_pixel_size
from foveate.processors.media.sources import EncodedImage, ImageLimits
from foveate.processors.media.video.deadline import VideoDeadline
from foveate.processors.media.video.index import PacketScan, VideoIndex, orientation_of
from foveate.processors.media.video_formats import SIGNATURE_BYTES, demuxer_for

_BUFFER_BYTES = 2**18
_MAX_STREAMS = 64
_MAX_FRAME_RATE = 240  # times max_video_seconds, this bounds the index whatever the timestamps say
_DECODERS = (
    *("h264", "hevc", "av1", "libdav1d", "vp8", "vp9", "theora", "prores", "mjpeg", "gif"),
    *("mpeg1video", "mpeg2video", "mpeg4", "msmpeg4v2", "msmpeg4", "h263", "flv", "vp6f"),
    *("wmv1", "wmv2", "wmv3", "vc1", "dnxhd", "dvvideo", "ffv1", "huffyuv", "png", "rawvideo"),
)
_UNTIMED = ("avi", "asf", "mpeg")  # these do not store every frame's presentation time
_WITH_DURATION = ("mov", "matroska", "flv", "avi")  # these store a reliable duration
_MISSING_LAST_FRAMES = 2  # some containers have more packets than frames
_REFERENCE_FRAMES = 8  # that a decoder holds, as a rule


class VideoFile:
    """All of one instance's work counts against `limits.video_decode_seconds`."""

    def __init__(self, file: EncodedImage, limits: ImageLimits) -> None:
        self._file = file
        self._limits = limits
        self._deadline = VideoDeadline(file.name, limits)

    def read_index(self) -> VideoIndex:
        """Reads every packet, and decodes only the first frame."""
        with self._open() as (container, stream, demuxer):
            stated = float((stream.duration or 0) * stream.time_base) or (
                (container.duration or 0) / av.time_base
            )
            self._check_length(stated if demuxer in _WITH_DURATION else 0)
            scan = self._scan(container, stream)
            packets, key_packets, times = scan.frames(demuxer not in _UNTIMED)
            if scan.first_frame is None or not len(packets):
                raise self._damaged("it has no frame that can be decoded")
            fps = scan.frame_rate(stream, len(packets), times)
            self._check_length(float(len(packets) / fps))
            tolerance = max(0.25, 3 / float(fps), 0.05 * stated)
            if demuxer in _WITH_DURATION and scan.end < stated - tolerance:
                raise self._damaged(f"it ends after {scan.end:.1f} of its {stated:.1f} seconds")
            frame = scan.first_frame
            self._check_size(frame.width, frame.height)
            orientation = orientation_of(frame)
            aspect = stream.sample_aspect_ratio or stream.codec_context.sample_aspect_ratio
            width, height = square_pixel_size((frame.width, frame.height), aspect)
            planes = sum(plane.buffer_size for plane in frame.planes)
            return VideoIndex(
                size=(height, width) if orientation.transposes else (width, height),
                fps=fps,
                orientation=orientation,
                decode_bytes=_REFERENCE_FRAMES * planes + 9 * frame.width * frame.height,
                skips_unreferenced=stream.codec.name == "h264" and not frame.interlaced_frame,
                times=times,
                packets=packets,
                key_packets=key_packets,
            )

    def frames(self, index: VideoIndex, numbers: Sequence[int]) -> Iterator[Pixels]:
        """The upright RGB frames with these numbers, which ascend and are distinct."""
        reformatter = VideoReformatter()

        def to_pixels(frame: Any) -> Pixels:
            with self._decoder_errors():
                pixels = reformatter.reformat(frame, format="rgb24").to_ndarray()
            return index.orientation.upright(pixels)

        done = 0
        if index.times is not None:
            for frame in self._from_keyframes(index, index.times, numbers):
                yield to_pixels(frame)
                done += 1
        if done < len(numbers):  # also where a keyframe was not enough to start from
            yield from map(to_pixels, self._from_start(index, numbers[done:]))

    def _from_keyframes(
        self, index: VideoIndex, times: NDArray[np.int64], numbers: Sequence[int]
    ) -> Iterator[Any]:
        """Decodes only from each frame's keyframe on. Stops at a frame that does not come out.

        The other packets are read and dropped, which unlike a seek is exact in every container.
        """
        is_needed = np.zeros(index.packets[numbers].max() + 2, bool)
        for number in numbers:
            is_needed[index.key_packets[number] : index.packets[number] + 1] = True
        wanted_packets = set(index.packets[numbers].tolist())
        wanted_times = times[numbers].tolist()[::-1]
        with self._open() as (container, stream, _):
            decoder = stream.codec_context
            for place, packet in enumerate(self._packets(container, stream)):
                if not is_needed[place]:
                    continue
                if index.skips_unreferenced:
                    decoder.skip_frame = "DEFAULT" if place in wanted_packets else "NONREF"
                frames = decoder.decode(packet)
                if not is_needed[place + 1]:
                    frames += decoder.decode(None)
                    decoder.flush_buffers()
                for frame in frames:
                    if frame.is_corrupt or frame.pts is None or frame.pts > wanted_times[-1]:
                        return
                    if frame.pts == wanted_times[-1]:
                        yield frame
                        wanted_times.pop()
                        if not wanted_times:
                            return
                if place + 2 == len(is_needed):
                    return

    def _from_start(self, index: VideoIndex, numbers: Sequence[int]) -> Iterator[Any]:
        wanted = list(numbers)[::-1]
        count = 0
        frame = None
        with self._open() as (container, stream, _):
            for frame in self._all_frames(container, stream, int(index.key_packets[0])):
                if frame.is_corrupt:
                    raise self._damaged(f"frame {count + 1} has errors")
                if count == wanted[-1]:
                    yield frame
                    wanted.pop()
                    if not wanted:
                        return
                count += 1
            if frame is None or len(index.packets) - count > _MISSING_LAST_FRAMES:
                raise self._damaged(f"only {count:,} of {len(index.packets):,} frames are there")
            yield from [frame] * len(wanted)

    def _all_frames(self, container: Any, stream: Any, first_packet: int) -> Iterator[Any]:
        for place, packet in enumerate(self._packets(container, stream)):
            if place >= first_packet:
                yield from stream.codec_context.decode(packet)
        yield from stream.codec_context.decode(None)

    def _scan(self, container: Any, stream: Any) -> PacketScan:
        scan = PacketScan()
        max_packets = max(1, self._limits.video_seconds) * _MAX_FRAME_RATE
        for packet in self._packets(container, ()):
            cost.charge(cost.SECONDS_PER_PACKET)
            scan.note_end(packet)  # the stated duration may be that of the sound
            if packet.stream_index != stream.index:
                continue
            # In MPEG-TS that flag also marks where two files were joined.
            if packet.is_corrupt and container.format.name != "mpegts":
                raise self._damaged("a frame is incomplete")
            scan.add(packet)
            if len(scan.times) > max_packets:
                self._check_length(math.inf)
            if scan.first_frame is None and scan.keys:
                scan.first_frame = next(iter(stream.codec_context.decode(packet)), None)
        if scan.first_frame is None:
            scan.first_frame = next(iter(stream.codec_context.decode(None)), None)
        return scan

    def _packets(self, container: Any, streams: Any) -> Iterator[Any]:
        """No streams means all. Leaves out the empty packets that mark the end."""
        for packet in container.demux(streams):
            self._deadline.check()
            if packet.size:
                yield packet

    @contextlib.contextmanager
    def _open(self) -> Iterator[tuple[Any, Any, str]]:
        """FFmpeg gets an open file and one demuxer, and may open no file or URL itself."""
        with self._file.open() as file, self._decoder_errors():
            if (demuxer := demuxer_for(file.read(SIGNATURE_BYTES))) is None:
                raise self._invalid(
                    "it is not an MP4, MOV, WebM, MKV, AVI, MPEG, FLV, WMV, Ogg or GIF video. "
                    "Playlists are never followed. Give one video file, or a list of frames."
                )
            file.seek(0)
            demuxing = {
                "format_whitelist": demuxer,
                "protocol_whitelist": "none",
                # Opening would decode a frame of each stream, with no limit on its size.
                "codec_whitelist": "none",
                "max_streams": str(_MAX_STREAMS),
            }
            with av.open(
                file,
                "r",
                format=demuxer,
                container_options=demuxing,
                metadata_errors="ignore",
                buffer_size=_BUFFER_BYTES,
            ) as container:
                stream = self._video_stream(container)
                # A decoder pads a frame to whole blocks before it applies its limit.
                max_pixels = min(self._limits.video_pixels * 5 // 4 + 2**16, 2**31 - 1)
                stream.codec_context.options = {"max_pixels": str(max_pixels)}
                stream.codec_context.thread_count = 1  # so that this thread's CPU time is all of it
                yield container, stream, demuxer

    def _video_stream(self, container: Any) -> Any:
        cover = av.stream.Disposition.attached_pic
        stream = next((s for s in container.streams.video if not s.disposition & cover), None)
        if stream is None:
            raise self._invalid("it has no video track. Give a file with pictures.")
        if stream.codec_context is None or stream.codec.name not in _DECODERS:
            raise self._invalid("its codec is not supported. Convert it to H.264.")
        self._check_size(stream.codec_context.width, stream.codec_context.height)  # if it is stated
        return stream

    def _check_size(self, width: int, height: int) -> None:
        if width * height > self._limits.video_pixels:
            raise self._too_large(
                f"{width}x{height} is over the limit of {self._limits.video_pixels:,} pixels. "
                "Shrink it, or raise max_video_pixels."
            )

    def _check_length(self, seconds: float) -> None:
        if seconds > self._limits.video_seconds:
            raise self._too_large(
                f"it is longer than the limit of {self._limits.video_seconds:g} seconds. Cut it, "
                "or raise max_video_seconds."
            )

    @contextlib.contextmanager
    def _decoder_errors(self) -> Iterator[None]:
        try:
            yield
        except RequestError:
            raise
        except Exception as error:  # PyAV's errors derive from many built-in types
            if isinstance(error, MemoryError) and not isinstance(error, av.FFmpegError):
                raise
            raise self._damaged(getattr(error, "strerror", None) or str(error)) from None

    def _damaged(self, cause: str) -> RequestError:
        return RequestError(
            f"Cannot decode {self._file.name} ({cause}): it is damaged or cut off, or its frames "
            "are over max_video_pixels. Copy or export it again.",
            code=ErrorCode.INVALID_VIDEO,
        )

    def _invalid(self, reason: str) -> RequestError:
        message = f"Cannot read {self._file.name}: {reason}"
        return RequestError(message, code=ErrorCode.INVALID_VIDEO)

    def _too_large(self, reason: str) -> RequestError:
        message = f"Cannot read {self._file.name}: {reason}"
        return RequestError(message, code=ErrorCode.VIDEO_TOO_LARGE)
