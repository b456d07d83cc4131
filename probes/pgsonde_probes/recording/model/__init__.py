"""The data model: declared tables, their coverage, polls, and the recording that holds them."""

from .activity import *
from .caches import *
from .clients import *
from .cutoff import *
from .pages import *
from .periods import *
from .polls import *
from .readings import *
from .resizes import *
from .stacks import *
from .types import *
from .versions import *
