"""Recording in, advice out. Needs no privileges and no server."""

from .advice import Advice, CacheAdvice, CurvePoint, Verdict
from .advisor import advise

__all__ = ["Advice", "CacheAdvice", "CurvePoint", "Verdict", "advise"]
