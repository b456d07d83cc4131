"""Every action that ends a session or changes a setting. No other module writes one."""

from .sessions import Action, cancel_waiter, end_on_primary, end_transaction, release_lock
from .settings import change_setting, set_for_server, way_back, where_to_set

__all__ = [
    "Action",
    "cancel_waiter",
    "change_setting",
    "end_on_primary",
    "end_transaction",
    "release_lock",
    "set_for_server",
    "way_back",
    "where_to_set",
]
