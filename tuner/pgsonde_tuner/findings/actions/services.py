"""How to change a setting where the role may not run ALTER SYSTEM, as on a managed service."""

import re

__all__ = ["parameter_step"]

_PLACES = {
    "rds": "Set this parameter in the instance's parameter group",
    "cloudsql": "Set this among the instance's database flags",
    "azure": "Set this among the server's parameters",
}
_ELSEWHERE = (
    "This role may not run ALTER SYSTEM. Set this parameter where the server's settings are kept"
)
_KILOBYTES = {"kB": 1, "MB": 1 << 10, "GB": 1 << 20}
_OWN_UNITS = {"max_wal_size": 1 << 10, "shared_buffers": 8, "temp_buffers": 8, "wal_buffers": 8}


def parameter_step(provider: str, name: str, value: str, needs_restart: bool) -> str:
    """Return how to set a parameter at a cloud provider, which takes numbers without units."""
    step = _PLACES.get(provider, _ELSEWHERE)
    if size := re.fullmatch(r"'?(\d+)([kMG]B)'?", value):
        number = int(size[1]) * _KILOBYTES[size[2]] // _OWN_UNITS.get(name, 1)
        step += f" (with no unit, {name} is {number})"
    return f"{step}, and {'restart the server' if needs_restart else 'have it applied'}"
