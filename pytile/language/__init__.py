"""The kernel language: `import pytile.language as T`. docs/language.md is the reference."""

from pytile.core.dtypes import (
    bfloat16,
    bfloat16x2,
    float4_e2m1fn,
    float4_e2m1fnx2,
    float6_e2m3fn,
    float6_e3m2fn,
    float8_e4m3fn,
    float8_e5m2,
    float8_e8m0fnu,
    float16,
    float16x2,
    float32,
    float32x2,
    float32x4,
    float64,
    int4,
    int8,
    int8x4,
    int16,
    int32,
    int64,
    tfloat32,
    uint4,
    uint8,
    uint16,
    uint32,
    uint64,
)
from pytile.core.dtypes import bool_ as bool
from pytile.frontend.branches import if_then_else
from pytile.language import _exports
from pytile.language._addresses import access_ptr, address_of, make_tensor, ptr
from pytile.language._allocate import (
    alloc_buffer,
    alloc_fragment,
    alloc_global,
    alloc_local,
    alloc_shared,
    alloc_var,
    empty,
)
from pytile.language._annotations import annotate_layout, annotate_safe_value
from pytile.language._async_copies import (
    async_copy,
    cp_async_barrier_noinc,
    ptx_commit_group,
    ptx_cp_async,
    ptx_wait_group,
    tma_store_arrive,
    tma_store_wait,
)
from pytile.language._atomics import (
    atomic_add,
    atomic_addx2,
    atomic_addx4,
    atomic_and,
    atomic_cas,
    atomic_exch,
    atomic_load,
    atomic_max,
    atomic_min,
    atomic_or,
    atomic_store,
    atomic_xor,
    threadfence,
    threadfence_block,
    threadfence_system,
)
from pytile.language._barriers import (
    named_barrier_arrive,
    sync_grid,
    sync_threads,
    syncthreads_and,
    syncthreads_count,
    syncthreads_or,
)
from pytile.language._bits import ffs, fns
from pytile.language._clusters import cluster_arrive, cluster_sync, cluster_wait, copy_cluster
from pytile.language._debug import device_assert, print
from pytile.language._dependent_launch import pdl_sync, pdl_trigger
from pytile.language._extern import asm, call_extern, call_pure_extern, import_source
from pytile.language._hints import (
    annotate_consumer_reg_alloc,
    annotate_min_blocks_per_sm,
    annotate_producer_reg_dealloc,
    annotate_restrict_buffers,
    assume,
    disable_warp_group_reg_alloc,
    no_set_max_nreg,
    prefetch,
)
from pytile.language._hopper import (
    alloc_barrier,
    barrier_arrive,
    barrier_wait,
    fence_proxy_async,
    mbarrier_arrive_expect_tx,
    mbarrier_expect_tx,
    set_max_nreg,
    tma_copy,
    wait_wgmma,
    wgmma_gemm,
    ws,
)
from pytile.language._im2col import im2col
from pytile.language._jumps import loop_break, thread_return
from pytile.language._launch import (
    Kernel,
    block_rank_in_cluster,
    get_block_binding,
    get_block_bindings,
    get_cluster_dims,
    get_thread_binding,
    get_thread_bindings,
    thread_binding,
    use_swizzle,
)
from pytile.language._layouts import Fragment, Layout
from pytile.language._loops import Parallel, Persistent, Pipelined, serial, unroll, vectorized
from pytile.language._matrices import ldmatrix, mma, mma_sp, stmatrix
from pytile.language._program import (
    Buffer,
    FragmentBuffer,
    LocalBuffer,
    Ref,
    SharedBuffer,
    StridedTensor,
    Tensor,
    const,
    dynamic,
    macro,
    prim_func,
)
from pytile.language._quantifiers import all_of, any_of
from pytile.language._random import (
    philox,
    rand,
    rand4x,
    randint,
    randint4x,
    randn,
    randn4x,
    rng_init,
    rng_rand,
    rng_rand_float,
)
from pytile.language._reducers import alloc_reducer, finalize_reducer, reducer_init, reducer_update
from pytile.language._reductions import (
    cummax,
    cummin,
    cumprod,
    cumsum,
    reduce_absmax,
    reduce_abssum,
    reduce_bitand,
    reduce_bitor,
    reduce_bitxor,
    reduce_max,
    reduce_min,
    reduce_sum,
)
from pytile.language._rounding import (
    fast_cos,
    fast_exp,
    fast_exp2,
    fast_exp10,
    fast_log,
    fast_log2,
    fast_log10,
    fast_rcp,
    fast_sin,
    fast_tan,
    ieee_add,
    ieee_fdiv,
    ieee_fmaf,
    ieee_frcp,
    ieee_frsqrt,
    ieee_fsqrt,
    ieee_mul,
    ieee_sub,
)
from pytile.language._scalars import (
    Cast,
    Select,
    abs,
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    bind,
    cast,
    ceil,
    ceildiv,
    clamp,
    clz,
    copysign,
    cos,
    cosh,
    dtype,
    erf,
    exp,
    exp2,
    exp10,
    expm1,
    floor,
    floordiv,
    floormod,
    fma,
    fmod,
    infinity,
    isfinite,
    isinf,
    isnan,
    log,
    log1p,
    log2,
    log10,
    max,
    min,
    mulhi,
    popcount,
    pow,
    reinterpret,
    round,
    rsqrt,
    shift_left,
    shift_right,
    sigmoid,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
    truncdiv,
    truncmod,
)
from pytile.language._scans import associative_reduce, associative_scan
from pytile.language._schedulers import BaseTileScheduler, PersistentTileScheduler
from pytile.language._sorting import argsort, sort, sort_key, topk
from pytile.language._tiles import GemmWarpPolicy, clear, copy, fill, gemm, gemm_sp, transpose
from pytile.language._values import arange, concatenate, full, stack, where, zeros
from pytile.language._vectors import Broadcast, Ramp, Shuffle, abs2, add2, extract_lane, fma2, max2, min2, mul2, sub2
from pytile.language._views import reshape, view
from pytile.language._warps import (
    activemask,
    all_sync,
    any_sync,
    ballot,
    ballot_sync,
    match_all_sync,
    match_any_sync,
    shfl_down,
    shfl_sync,
    shfl_up,
    shfl_xor,
    sync_warp,
    tvm_warp_activemask,
    tvm_warp_shuffle,
    tvm_warp_shuffle_down,
    tvm_warp_shuffle_up,
    tvm_warp_shuffle_xor,
    warp_reduce_bitand,
    warp_reduce_bitor,
    warp_reduce_max,
    warp_reduce_min,
    warp_reduce_sum,
)

# Other spellings that TileLang kernels use.
parallel = Parallel
Serial = serial
symbolic = dynamic
mbarrier_arrive = barrier_arrive
mbarrier_wait_parity = barrier_wait
half = float16
"""Another name for `float16`."""
float = float32
"""Another name for `float32`."""
double = float64
"""Another name for `float64`."""
float8_e4m3 = float8_e4m3fn
"""Another name for `float8_e4m3fn`."""
short = int16
"""Another name for `int16`."""
int = int32
"""Another name for `int32`."""
uint = uint32
"""Another name for `uint32`."""
long = int64
"""Another name for `int64`."""

# fmt: off
__all__ = [
    # programs
    "Buffer", "FragmentBuffer", "LocalBuffer", "Ref", "SharedBuffer", "StridedTensor", "Tensor", "const", "dynamic",
    "macro", "prim_func", "symbolic",
    # launches
    "Kernel", "block_rank_in_cluster", "get_block_binding", "get_block_bindings", "get_thread_binding",
    "get_thread_bindings", "thread_binding", "use_swizzle",
    # buffers
    "alloc_buffer", "alloc_fragment", "alloc_global", "alloc_local", "alloc_shared", "alloc_var", "empty",
    # loops
    "Parallel", "Persistent", "Pipelined", "Serial", "parallel", "serial", "unroll", "vectorized",
    "BaseTileScheduler", "PersistentTileScheduler",
    # random numbers
    "philox", "rand", "rand4x", "randint", "randint4x", "randn", "randn4x", "rng_init", "rng_rand", "rng_rand_float",
    # tiles
    "GemmWarpPolicy", "all_of", "any_of", "clear", "copy", "fill", "gemm", "gemm_sp", "im2col", "transpose",
    # reductions and scans
    "associative_reduce", "associative_scan",
    "cummax", "cummin", "cumprod", "cumsum", "reduce_absmax", "reduce_abssum", "reduce_bitand", "reduce_bitor",
    "reduce_bitxor", "reduce_max", "reduce_min", "reduce_sum",
    # sorting
    "argsort", "sort", "sort_key", "topk",
    # reducers
    "alloc_reducer", "finalize_reducer", "reducer_init", "reducer_update",
    # atomics
    "atomic_add", "atomic_addx2", "atomic_addx4", "atomic_load", "atomic_max", "atomic_min", "atomic_or",
    "atomic_store", "atomic_and", "atomic_cas", "atomic_exch", "atomic_xor", "threadfence", "threadfence_block",
    "threadfence_system",
    # barriers
    "sync_grid", "sync_threads", "syncthreads_and", "syncthreads_count", "syncthreads_or", "named_barrier_arrive",
    "sync_warp",
    # jumps and bits
    "loop_break", "thread_return", "ffs", "fns",
    # warps
    "activemask", "all_sync", "any_sync", "ballot", "ballot_sync", "match_all_sync", "match_any_sync", "shfl_down",
    "shfl_sync", "shfl_up", "shfl_xor", "tvm_warp_activemask", "tvm_warp_shuffle", "tvm_warp_shuffle_down",
    "tvm_warp_shuffle_up", "tvm_warp_shuffle_xor", "warp_reduce_bitand", "warp_reduce_bitor", "warp_reduce_max",
    "warp_reduce_min", "warp_reduce_sum",
    # Hopper by hand
    "alloc_barrier", "barrier_arrive", "barrier_wait", "fence_proxy_async", "mbarrier_arrive", "mbarrier_wait_parity",
    "set_max_nreg", "tma_copy", "wait_wgmma", "wgmma_gemm", "ws",
    # tensor cores, warp by warp
    "ldmatrix", "mma", "mma_sp", "stmatrix",
    # asynchronous copies, clusters and dependent launch
    "async_copy", "cluster_arrive", "cluster_sync", "cluster_wait", "copy_cluster", "cp_async_barrier_noinc",
    "get_cluster_dims", "mbarrier_arrive_expect_tx", "mbarrier_expect_tx", "pdl_sync", "pdl_trigger",
    "ptx_commit_group", "ptx_cp_async", "ptx_wait_group", "tma_store_arrive", "tma_store_wait",
    # tile values
    "arange", "concatenate", "full", "stack", "where", "zeros",
    # scalars
    "Cast", "Select", "abs", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "bind", "cast", "ceil",
    "ceildiv", "clamp", "clz", "copysign", "cos", "cosh", "dtype", "erf", "exp", "exp2", "exp10", "expm1", "floor",
    "floordiv", "floormod", "fma", "fmod", "infinity", "isfinite", "isinf", "isnan", "log", "log1p", "log2", "log10",
    "max", "min", "popcount", "pow", "reinterpret", "round", "rsqrt", "sigmoid", "sin", "sinh", "sqrt", "tan", "tanh",
    "trunc", "truncdiv", "truncmod", "if_then_else", "shift_left", "shift_right", "mulhi",
    # views, annotations and hints
    "Layout", "annotate_layout", "annotate_safe_value", "assume", "disable_warp_group_reg_alloc", "no_set_max_nreg",
    "Fragment", "annotate_consumer_reg_alloc", "annotate_min_blocks_per_sm", "annotate_producer_reg_dealloc",
    "annotate_restrict_buffers", "prefetch",
    "reshape", "view",
    # the user's own CUDA C
    "asm", "call_extern", "call_pure_extern", "import_source",
    # addresses
    "access_ptr", "address_of", "make_tensor", "ptr",
    # debugging
    "device_assert", "print",
    # dtypes
    "bfloat16", "float8_e4m3fn", "float8_e5m2", "float16", "float32", "float64", "int8", "int16", "int32", "int64",
    "tfloat32", "uint8", "uint16", "uint32", "uint64", "bool", "half", "float", "double", "float8_e4m3", "short", "int",
    "uint", "long",
    # rounding modes and approximations
    "fast_cos", "fast_exp", "fast_exp2", "fast_exp10", "fast_log", "fast_log2", "fast_log10", "fast_rcp", "fast_sin",
    "fast_tan",
    "ieee_add", "ieee_fdiv", "ieee_fmaf", "ieee_frcp", "ieee_frsqrt", "ieee_fsqrt", "ieee_mul", "ieee_sub",
    # vectors
    "Broadcast", "Ramp", "Shuffle", "abs2", "add2", "extract_lane", "fma2", "max2", "min2", "mul2", "sub2",
    # dtypes for storage, and vectors
    "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn", "float8_e8m0fnu", "int4", "uint4",
    "bfloat16x2", "float4_e2m1fnx2", "float16x2", "float32x2", "float32x4", "int8x4",
]
# fmt: on
_exports.export(globals())
