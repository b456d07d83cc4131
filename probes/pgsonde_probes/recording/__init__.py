"""The public interface to recordings and histories. It needs no privileges, libbpf or server."""

from .model import Recording, RecordingError
from .queries import QueryResult, query
from .source import open_recording

__all__ = ["QueryResult", "Recording", "RecordingError", "open_recording", "query"]
