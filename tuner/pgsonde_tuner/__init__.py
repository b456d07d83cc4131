"""Turns a recording into advice. It needs no privileges and no server."""

from .advice import Advice, CacheAdvice, CurvePoint, Finding
from .advisor import advise
from .policy import Severity, Verdict

__all__ = ["Advice", "CacheAdvice", "CurvePoint", "Finding", "Severity", "Verdict", "advise"]
