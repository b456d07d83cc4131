"""Every action that ends a session or changes a setting. No other module writes one."""

from .action import Action, sql
from .buffers import buffer_changes
from .connections import free_connections
from .freezing import freeze, freezing_slot
from .replication import awaited_standbys, end_feedback, free_commits, free_slot, standby_states
from .sessions import (
    cancel_waiter,
    end_idle_transactions,
    end_on_primary,
    end_transaction,
    free_replay,
    process_kind,
    release_lock,
)
from .settings import (
    change_for_role,
    change_setting,
    set_for_role,
    set_for_server,
    way_back,
    where_to_set,
)

__all__ = [
    "Action",
    "awaited_standbys",
    "buffer_changes",
    "cancel_waiter",
    "change_for_role",
    "change_setting",
    "end_feedback",
    "end_idle_transactions",
    "end_on_primary",
    "end_transaction",
    "free_commits",
    "free_connections",
    "free_replay",
    "free_slot",
    "freeze",
    "freezing_slot",
    "process_kind",
    "release_lock",
    "set_for_role",
    "set_for_server",
    "sql",
    "standby_states",
    "way_back",
    "where_to_set",
]
