"""Has the running kernel verify every BPF program, with the options off and with them on."""

from pgsonde_probes.layout import Layout
from pgsonde_probes.probes import Probes
from pgsonde_probes.recording import StackKind
from pgsonde_probes.tracer import _ADDRESSES, Tracer
from pgsonde_probes.usdt import Group, programs

addresses = Layout(**dict.fromkeys(_ADDRESSES, 1))
everything = Probes(stream_min_ns=0, stacks=frozenset(StackKind), max_cpu=1)
Tracer(None, Layout(), Probes(waits=False)).close()
for probes in (Probes(), Probes(max_cpu=1), everything):
    Tracer(None, addresses, probes, programs(Group)).close()
