"""The table of header functions that the IR may call, as `pt::<name>`, and the traits by which passes know them.

What a call reads and writes is on its `Address` operands. Tile IR may hold only these, and lowering makes the rest:
the shuffles (a lane mask, a value, a lane or a distance, and a width), the votes (a lane mask and a value),
`sync_warp` (a lane mask), the fences, `await_blocks`,
`prefetch`, `fence_proxy_async`, the commits and waits of copies, those of a dependent launch,
and `extern`, which is any function of the user's.
"""

from enum import Enum
from typing import NamedTuple


class Trait(Enum):
    """Each value lists the primitives that have the trait."""

    __hash__ = object.__hash__  # an Enum's own is written in Python, and passes ask often

    LANE_MASK = """
        shuffle shuffle_xor shuffle_up shuffle_down ballot match_any sync_warp active_lanes
    """  # is the first operand
    WARP_BARRIER = "sync_warp"  # without a mask, of the whole warp
    ACTIVE_LANES = "active_lanes"  # a ballot among the lanes that have come the same way, which lowering finds
    FENCE = "fence_block fence_device fence_system"
    WARP_UNIFORM = "ballot shuffle active_lanes"  # its result is, if all but its second operand are
    MATRIX_ACCESS = "ldmatrix stmatrix load_matrices store_matrices"  # each lane points at 16 bytes
    MMA = "mma mma_sync"
    MMA_TEMPLATE = "mma_sync"  # its template is a `core.mma.Mma`
    WGMMA = "wgmma sparse_wgmma"  # the first template argument is N; a fifth operand is metadata
    TMA_LOAD = "tma_load tma_load_multicast"
    ASYNC_PROXY = "matrix_descriptor tma_load tma_load_multicast tma_store tma_add"  # is how it reaches shared memory
    SEND = "send_to_block"  # its first operand is a place in another block, and an mbarrier there orders the write
    HINT = "prefetch"  # changes only speed
    PROXY_FENCE = "fence_proxy_async"
    COPY_COMMIT = "cp_async_commit"
    COPY_WAIT = "cp_async_wait"  # the template argument is the number of groups left in flight
    STORE_GROUP = "tma_store_commit tma_store_wait"
    STORE_WAIT = "tma_store_wait"
    DEPENDENT_LAUNCH = "launch_dependents wait_for_prerequisites"
    GRID_WAIT = "wait_for_prerequisites"  # until here, earlier launches may still be writing
    WAITED_FOR = """
        mbarrier_arrive mbarrier_arrive_at mbarrier_wait mbarrier_expect_tx elect tma_load
        tma_load_multicast tma_store stmatrix setmaxnreg start_cluster sync_cluster wgmma wgmma_fence wgmma_commit
        wgmma_wait mbarrier_arrive_expect_tx mbarrier_track_copies cluster_arrive cluster_wait copy_to_block
        arrive_named wait_named await_blocks send_to_block tma_add
    """  # others wait for the threads that call it, or it works on for them, so none of those may end early


class Primitive(NamedTuple):
    header: str
    traits: frozenset[Trait]


_BY_HEADER = {
    "primitives.cuh": """
        shuffle shuffle_xor shuffle_up shuffle_down ballot load store accumulate prefetch cp_async cp_async_commit
        cp_async_wait ldmatrix pack_word mma match_any sync_warp active_lanes arrive_named wait_named fence_block
        fence_device fence_system await_blocks
    """,
    "prelude.cuh": "extern",
    "copy.cuh": "store_first accumulate_first cp_async_last",
    "requests.cuh": "request request_shifted unpack",
    "scalar.cuh": "divide_all",
    "pairs.cuh": "narrow_all widen_all extremum divide_each split_word",
    "nibbles.cuh": "store_nibble load_nibbles",
    "reduce.cuh": """
        reduce_lanes reduce_scatter all_gather redux_add redux_max redux_min redux_max_nan redux_min_nan redux_bitand
        redux_bitor redux_bitxor
    """,
    "matrices.cuh": "load_matrices store_matrices mma_sync sparse_wgmma copy_words",
    "send.cuh": "send_to_block",
    "sort.cuh": "sort_run merge_runs merge_lanes finish_merge offer_keys take_keys",
    "hopper.cuh": """
        mbarrier_init fence_mbarrier_init mbarrier_expect_tx mbarrier_arrive mbarrier_arrive_at mbarrier_wait elect
        fence_proxy_async tma_load tma_load_multicast tma_store tma_store_commit tma_store_wait setmaxnreg
        stmatrix start_cluster sync_cluster matrix_descriptor wgmma wgmma_fence wgmma_commit wgmma_wait end_block keep
        mbarrier_arrive_expect_tx mbarrier_complete_tx mbarrier_track_copies cluster_arrive cluster_wait copy_to_block
        launch_dependents wait_for_prerequisites prefetch_tensor_map copy_word tma_add
    """,
}
PRIMITIVES = {
    name: Primitive(header, frozenset(trait for trait in Trait if name in trait.value.split()))
    for header, names in _BY_HEADER.items()
    for name in names.split()
}
