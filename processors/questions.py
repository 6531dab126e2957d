"""Tells videos from images in a list of files, as given by a command or a table's row."""

from collections.abc import Sequence

from foveate.processors.media.video.videos import split_videos
from foveate.processors.media.video_formats import is_video
from foveate.processors.prompts import VideoInput


def mark_videos(sources: Sequence[object], reads_files: bool = False) -> list[object]:
    """Wraps each video for `ask_about`. `reads_files` is `is_video`'s `reads_file`."""
    return [VideoInput(one) if is_video(one, reads_files) else one for one in sources]


def as_videos(sources: Sequence[object]) -> list[object]:
    """For a cell in a column of videos: it holds one video, several, or the frames of one."""
    videos = list(sources) if len(sources) == 1 else split_videos(list(sources))
    return [None if video is None else VideoInput(video) for video in videos]
