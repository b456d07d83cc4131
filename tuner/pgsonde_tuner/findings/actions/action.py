"""The type of a finding's advice."""

from dataclasses import dataclass

__all__ = ["Action", "sql"]


@dataclass(frozen=True)
class Action:
    """Advice in words, and the SQL statements that those words hold."""

    text: str
    statements: tuple[str, ...] = ()
    """The SQL in the text, which a view must keep whole."""

    def __add__(self, other: "Action | str") -> "Action":
        more = Action(other) if isinstance(other, str) else other
        return Action(f"{self.text} {more.text}".strip(), self.statements + more.statements)


def sql(statement: str) -> Action:
    """Return an action that consists of one statement. Pass it without its semicolon."""
    return Action(f"{statement};", (f"{statement};",))
