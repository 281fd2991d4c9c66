"""Reading a text file of any size for calibration or scoring."""

import io
import json
import os
from collections.abc import Iterator
from typing import NamedTuple

_EXCERPT = 8192  # characters, which is 16 for each token of a window
_FEWEST_EXCERPTS = 256


class Text(NamedTuple):
    content: str
    name: str  # what messages call it

    def halves(self) -> tuple["Text", "Text"]:
        """One part to calibrate on, and another to score."""
        middle = len(self.content) // 2
        first, second = self.content[:middle], self.content[middle:]
        return Text(first, f"the first half of {self.name}"), Text(second, f"the second half of {self.name}")


def read_text(path: str | os.PathLike[str], tokens: int = 0) -> Text:
    """The text of a file in UTF-8 or with a byte order mark, with `\\n` for line ends.

    A file or pipe of over four million characters gives evenly spread excerpts, with plenty for `tokens` tokens. All of
    it is read and checked, but only those are kept.
    """
    most = 2 * max(_FEWEST_EXCERPTS, 16 * tokens // _EXCERPT)
    kept, stride = [], 1
    for index, excerpt in enumerate(_excerpts(path)):
        if index % stride == 0:
            kept.append(excerpt)
        if len(kept) > most:  # The length of a pipe is unknown, so the excerpts are thinned as they come.
            kept, stride = kept[::2], stride * 2
    return Text(("" if stride == 1 else "\n").join(kept), os.fspath(path))


def _excerpts(path: str | os.PathLike[str]) -> Iterator[str]:
    """The whole text, in pieces of _EXCERPT characters."""
    with open(path, "rb") as data, io.TextIOWrapper(data, json.detect_encoding(data.peek(4))) as stream:
        try:
            while excerpt := stream.read(_EXCERPT):
                if "\0" in excerpt:
                    raise ValueError(f"{path} holds NUL characters, so it is not plain text; save it as UTF-8")
                yield excerpt
        except UnicodeDecodeError as error:
            place = f"{error.reason} at the end of {error.object[max(0, error.start - 20) : error.end]!r}"
            raise ValueError(f"{path} is not {error.encoding.upper()} text ({place}); save it as UTF-8") from None
