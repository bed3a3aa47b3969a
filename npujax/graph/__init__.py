"""The IR. A `Trace` records calls as they come; `link` turns them into a `Graph`, which is its own key."""

from npujax.graph.ir import Builder, Graph, Op, Ref, Type, primitive, substitute
from npujax.graph.passes import (
    inline,
    pack_scalars,
    packed_arguments,
    prune,
    rewrite,
    separate_outputs,
    spread_scalars,
)
from npujax.graph.text import render
from npujax.graph.trace import Trace, Value, link, scalar
from npujax.graph.validate import validate
