"""The table of header functions that the IR may call, as `pt::<name>`.

What a call reads and writes is on its `Address` operands. Tile IR may hold only these, and lowering makes the rest:
the shuffles (a lane mask, a value, a lane or a distance, and a width), `ballot` (a lane mask and a predicate),
`prefetch`, `fence_async`, and `extern`, which is any function of the user's.
"""

_BY_HEADER = {
    "primitives.cuh": """
        shuffle shuffle_xor shuffle_up shuffle_down ballot
        load store accumulate prefetch copy_async commit_async wait_async load_matrix pack_word mma
    """,
    "prelude.cuh": "extern",
    "copy.cuh": "load_first store_first accumulate_first copy_last",
    "scalar.cuh": "divide_all",
    "reduce.cuh": "reduce_lanes",
    "scan.cuh": "segment_totals scan_segments",
    "hopper.cuh": """
        init_barrier publish_barriers expect_bytes arrive arrive_at await_phase elect sync_warp fence_async
        load_tile load_tile_multicast store_tile commit_stores wait_stores set_registers store_matrix
        start_cluster sync_cluster matrix_descriptor wgmma wgmma_fence wgmma_commit wgmma_wait end_block keep
    """,
}
PRIMITIVES = {name: header for header, names in _BY_HEADER.items() for name in names.split()}
