"""A console for tests that show hundreds of results, most of whose tables are the same."""

import io
import pickle

from rich.console import Console

_LAID_OUT: dict[bytes, str] = {}


class CachingConsole(Console):
    """Collects its output in `text`. It lays out each distinct table or paragraph only once."""

    def __init__(self):
        super().__init__(file=io.StringIO())

    @property
    def text(self):
        return self.file.getvalue()

    def print(self, *objects, **options):
        if (key := pickle.dumps((objects, options))) not in _LAID_OUT:
            with self.capture() as captured:
                super().print(*objects, **options)
            _LAID_OUT[key] = captured.get()
        self.file.write(_LAID_OUT[key])
