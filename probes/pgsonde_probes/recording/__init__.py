"""The public interface to recordings and histories. It needs no privileges, libbpf or server."""

from .model import Recording, RecordingError
from .store.reader import open_recording

__all__ = ["Recording", "RecordingError", "open_recording"]
