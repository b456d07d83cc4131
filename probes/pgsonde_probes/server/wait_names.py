"""Gets the names of wait events and backend types from the server's own code."""

from contextlib import suppress

from ..recording.model import WAIT_CLASSES, version
from .memory import UNREADABLE, Image, Memory
from .process import Server
from .sandbox import call_in_copy
from .shmem.index import read_index

__all__ = ["read_names"]

_EVENTS_PER_CLASS = 200
_BACKEND_TYPES = 32
_LWLOCK, _BUFFER, _EXTENSION, _CLIENT_READ = 0x01 << 24, 0x04 << 24, 0x07 << 24, 0x06 << 24
_TRANCHES, _TRANCHE_BYTES = 256, 68
_NO_NAME = ("", "???", "extension", "unknown wait event", "unknown process type")


def read_names(
    server: Server, image: Image, memory: Memory
) -> tuple[dict[int, str], dict[int, str]]:
    """Return the names of wait events, as Class:Name, and of backend types, each by number.

    Raises one of UNREADABLE if the server's code does not give them.
    """
    events = [
        number << 24 | event
        for number in WAIT_CLASSES
        # The names of extensions' own events are behind a lock in shared memory.
        for event in range(1 if number << 24 == _EXTENSION else _EVENTS_PER_CLASS)
    ]
    name_event, name_type = map(image.address, ("pgstat_get_wait_event", "GetBackendTypeDesc"))
    calls = [(name_event, e) for e in events] + [(name_type, n) for n in range(_BACKEND_TYPES)]
    answers = call_in_copy(*image.copy(memory), calls)
    names = {e: name for e, name in zip(events, answers, strict=False) if name not in _NO_NAME}
    if names.get(_CLIENT_READ) != "ClientRead":
        raise ValueError("they make no sense")
    # Up to 16, a class with one event gives its name to every number.
    names = {e: n for e, n in names.items() if not e & 0xFFFF or n != names.get(e & ~0xFFFF)}
    known = version(server.major_version)
    with suppress(*UNREADABLE):
        if known.embeds_locks:
            first = 1 + max(event for event in names if event >> 24 == _LWLOCK >> 24)
            names |= enumerate(_shared_lock_names(server, memory), first)
        else:
            names |= _extension_locks(image, memory)
    classes = WAIT_CLASSES | ({_BUFFER >> 24: "Buffer"} if known.has_buffer_waits else {})
    types = {n: name for n, name in enumerate(answers[len(events) :]) if name not in _NO_NAME}
    return {event: f"{classes[event >> 24]}:{name}" for event, name in names.items()}, types


def _extension_locks(image: Image, memory: Memory) -> dict[int, str]:
    """Return the names of the LWLock tranches that preloaded libraries have requested."""
    (count,) = memory.unpack("i", image.address("NamedLWLockTrancheRequests"))
    array = memory.pointer(image.address("NamedLWLockTrancheArray"))
    entries = (memory.unpack("i4xQ", array + 16 * n) for n in range(min(count, 256)))
    return {_LWLOCK | number: memory.text(name) for number, name in entries}


def _shared_lock_names(server: Server, memory: Memory) -> list[str]:
    """Return the names of extensions' LWLock tranches, which are in shared memory from 19.

    Their struct is in no header. It has an array whose entries start with a name, and then a count.
    """
    if not (array := read_index(memory, server).get("LWLock tranches")):
        return []
    (count,) = memory.unpack("i", array + _TRANCHES * _TRANCHE_BYTES)
    return [memory.text(array + n * _TRANCHE_BYTES) for n in range(min(count, _TRANCHES))]
