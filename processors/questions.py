"""For a command or a table, whose files come as one list: tells its videos from its images."""

from collections.abc import Sequence

from foveate.processors.media.video.videos import split_videos
from foveate.processors.media.video_formats import is_video
from foveate.processors.prompts import VideoInput


def mark_videos(sources: Sequence[object], reads_files: bool = False) -> list[object]:
    """Wraps each video for `ask_about`. `reads_files` is as for `is_video`."""
    return [VideoInput(one) if is_video(one, reads_files) else one for one in sources]


def as_videos(sources: Sequence[object]) -> list[object]:
    """For a cell in a column of videos: it holds one video, several, or the frames of one."""
    videos = list(sources) if len(sources) == 1 else split_videos(list(sources))
    return [None if video is None else VideoInput(video) for video in videos]
