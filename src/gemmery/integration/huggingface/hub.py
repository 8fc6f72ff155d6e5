"""Tells a model's name on the Hugging Face Hub from a mistyped path, which must not leave the machine."""

import difflib
import os
import re
from pathlib import Path

PREFIX = "hf://"  # marks a name that could be taken for a path
# In a model's name a dot comes before a digit, as in Llama-3.1-8B, or in Whisper's `.en`.
_HUB_NAME = re.compile(r"(?P<owner>[^\W_][\w-]*)/\w(?:[\w-]|\.\d)*(?:\.en)?", re.ASCII)
_FOLDER_NAME = re.compile(
    r"(bench(mark)?|build|cache|checkpoint|ckpt|config|data(set)?|deploy|download|experiment|export|file|home"
    r"|input|log|mnt|model|out(put)?|profile|result|run|save|scratch|src|te?mp|trace|weight|work(load)?)s?",
    re.IGNORECASE,
)


def is_name(source: str) -> bool:
    """Whether it has the prefix, or plainly reads as `owner/name`."""
    if not (found := _HUB_NAME.fullmatch(source)) or _FOLDER_NAME.fullmatch(found["owner"]):
        return source.startswith(PREFIX)
    owner, folders = found["owner"], [path.name for path in Path().glob("*/")]
    return not (os.path.lexists(owner) or difflib.get_close_matches(owner, folders, 1, 0.8))
