"""Stores an array as byte planes: all first bytes, then all second bytes, and so on.

Most planes of a column are constant, so this compresses smaller and several times as fast.
"""


def shuffle_bytes(data: bytes, width: int) -> bytes:
    """Every element's first byte, then every second byte, and so on. That compresses better."""
    return b"".join(data[at::width] for at in range(width))


def unshuffle_bytes(planes: bytes, width: int) -> bytes:
    """Undoes shuffle_bytes()."""
    count = len(planes) // width
    data = bytearray(planes[:: count or 1]) * count  # the first element, repeated
    for at in range(width):
        plane = planes[at * count : (at + 1) * count]
        if plane != plane[:1] * count:
            data[at::width] = plane
    return bytes(data)
