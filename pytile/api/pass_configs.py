"""The keys of `pass_configs`, TileLang's other compile keywords, and the options that they set."""

from __future__ import annotations

import difflib
import os
import re
import shlex
from collections.abc import Iterator, Mapping
from enum import Enum
from typing import Any

import numpy as np

from pytile.core.options import Options
from pytile.errors import CompileError


class PassConfigKey(str, Enum):
    """A key of `pass_configs`. The member and its string mean the same."""

    DISABLE_VECTORIZE = "pytile.disable_vectorize"
    DISABLE_SWIZZLE = "pytile.disable_swizzle"
    DISABLE_ASYNC_COPY = "pytile.disable_async_copy"
    DISABLE_TENSOR_CORES = "pytile.disable_tensor_cores"
    DISABLE_SWAP_OPERANDS = "pytile.disable_swap_operands"
    DISABLE_HOLD_OPERANDS = "pytile.disable_hold_operands"
    DISABLE_UNPACK_PAIRS = "pytile.disable_unpack_pairs"
    DISABLE_EARLY_LOADS = "pytile.disable_early_loads"
    DISABLE_TMA = "pytile.disable_tma"
    DISABLE_WGMMA = "pytile.disable_wgmma"
    DISABLE_WARP_SPECIALIZE = "pytile.disable_warp_specialize"
    DISABLE_REDUCE_SCATTER = "pytile.disable_reduce_scatter"
    DISABLE_ROW_CLUSTERS = "pytile.disable_row_clusters"
    DISABLE_MATRIX_LOADS = "pytile.disable_matrix_loads"
    DISABLE_MIXED_TMA_STORES = "pytile.disable_mixed_tma_stores"
    DISABLE_EXTRA_STAGES = "pytile.disable_extra_stages"
    DISABLE_PERSISTENT = "pytile.disable_persistent"
    DISABLE_MULTICAST = "pytile.disable_multicast"
    DISABLE_STAGED_STORES = "pytile.disable_staged_stores"
    DISABLE_STORE_WARPS = "pytile.disable_store_warps"
    DISABLE_GATHERS = "pytile.disable_gathers"
    DISABLE_REALIGN = "pytile.disable_realign"
    DISABLE_DENSE_STORES = "pytile.disable_dense_stores"
    DISABLE_EXTRA_THREADS = "pytile.disable_extra_threads"
    DISABLE_SKIP_MASKS = "pytile.disable_skip_masks"
    DISABLE_OVERLAP_GEMMS = "pytile.disable_overlap_gemms"
    DISABLE_PING_PONG = "pytile.disable_ping_pong"
    DISABLE_SHORT_EXPONENTIALS = "pytile.disable_short_exponentials"
    DISABLE_LAUNCH_SIZES = "pytile.disable_launch_sizes"
    DISABLE_CACHED_REREADS = "pytile.disable_cached_rereads"
    DISABLE_LONGEST_FIRST = "pytile.disable_longest_first"
    DISABLE_TMA_REDUCE = "pytile.disable_tma_reduce"
    DISABLE_SMALL_TILES = "pytile.disable_small_tiles"
    DISABLE_CHAINED_LAUNCHES = "pytile.disable_chained_launches"

    # TileLang's keys that are honoured.
    TL_ENABLE_FAST_MATH = "tl.enable_fast_math"
    TL_DISABLE_FAST_MATH = "tl.disable_fast_math"  # of earlier releases, which libraries still name
    TL_DISABLE_THREAD_STORAGE_SYNC = "tl.disable_thread_storage_sync"
    TIR_DISABLE_VECTORIZE = "tirx.disable_vectorize"
    TL_ENABLE_ASYNC_COPY = "tl.enable_async_copy"
    TIR_USE_ASYNC_COPY = "tirx.use_async_copy"
    TL_DISABLE_TMA_LOWER = "tl.disable_tma_lower"
    TL_DISABLE_WARP_SPECIALIZED = "tl.disable_warp_specialized"
    TL_DISABLE_WGMMA = "tl.disable_wgmma"
    TL_DEVICE_COMPILE_FLAGS = "tl.device_compile_flags"
    TL_PTXAS_REGISTER_USAGE_LEVEL = "tl.ptxas_register_usage_level"
    TL_CONFIG_INDEX_BITWIDTH = "tl.config_index_bitwidth"

    # This is refused, unless it is empty.
    TIR_ADD_LOWER_PASS = "tirx.add_lower_pass"

    # This switches off instructions that pytile does not emit.
    TL_DISABLE_VECTORIZE_256 = "tl.disable_vectorize_256"

    # These steer passes that pytile does not have, and change the result of no valid program.
    CUDA_KERNELS_OUTPUT_DIR = "cuda.kernels_output_dir"
    TIR_DISABLE_CSE = "tirx.disable_cse_tir"
    TIR_DISABLE_STORAGE_REWRITE = "tirx.disable_storage_rewrite"
    TIR_ENABLE_DEBUG = "tirx.enable_debug"
    TIR_ENABLE_EQUIV_TERMS_IN_CSE = "tir.enable_equiv_terms_in_cse_tir"
    TIR_MERGE_STATIC_SMEM = "tirx.merge_static_smem"
    TIR_NOALIAS = "tirx.noalias"
    TIR_SIMPLIFY = "tirx.Simplify"
    TL_AST_PRINT_ENABLE = "tl.ast_print_enable"
    TL_DEBUG_MERGE_SHARED_MEMORY_ALLOCATIONS = "tl.debug_merge_shared_memory_allocations"
    TL_DISABLE_BUFFER_INIT_CHECK = "tl.disable_buffer_init_check"
    TL_DISABLE_DATA_RACE_CHECK = "tl.disable_data_race_check"
    TL_DISABLE_LOOP_UNSWITCHING = "tl.disable_loop_unswitching"
    TL_DISABLE_OUT_OF_BOUND_WARNING = "tl.disable_out_of_bound_warning"
    TL_DISABLE_PRELOWER_SEMANTIC_CHECK = "tl.disable_prelower_semantic_check"
    TL_DISABLE_SAFE_MEMORY_ACCESS = "tl.disable_safe_memory_legalize"
    TL_DISABLE_SHARED_MEMORY_REUSE = "tl.disable_shared_memory_reuse"
    TL_DISABLE_SHUFFLE_ELECT = "tl.disable_shuffle_elect"
    TL_DUMP_IR_DIR = "tl.dump_ir_path"
    TL_EMIT_LINE_DIRECTIVES = "tl.emit_line_directives"
    TL_ENABLE_AGGRESSIVE_SHARED_MEMORY_MERGE = "tl.enable_aggressive_shared_memory_merge"
    TL_ENABLE_AUTO_SCHEDULE = "tl.enable_auto_schedule"
    TL_ENABLE_AUTO_WARP_SPECIALIZATION = "tl.enable_auto_warp_specialization"
    TL_ENABLE_DUMP_IR = "tl.enable_dump_ir"
    TL_ENABLE_FP32X2_REDUCTION = "tl.enable_fp32x2_reduction"
    TL_ENABLE_LOWER_LDGSTG = "tl.enable_lower_ldgstg"
    TL_ENABLE_LOWER_LDGSTG_PREDICATED = "tl.enable_lower_ldgstg_predicated"
    TL_ENABLE_REDUCER_PLAN_VERBOSE = "tl.enable_reducer_plan_verbose"
    TL_ENABLE_VECTORIZE_PLANNER_VERBOSE = "tl.enable_vectorize_planner_verbose"
    TL_FORCE_LET_INLINE = "tl.force_let_inline"
    TL_IF_STMT_BINDING_INLINE_REPLAYABLE_BINDS = "tl.if_stmt_binding_inline_replayable_binds"
    TL_LAYOUT_COST_MODEL = "tl.layout_cost_model"
    TL_LAYOUT_VISUALIZATION_ENABLE = "tl.layout_visualization_enable"
    TL_LAYOUT_VISUALIZATION_FORMATS = "tl.layout_visualization_formats"
    TL_LOOP_UNSWITCHING_ALLOW_NON_TRIVIAL_ELSE = "tl.loop_unswitching_allow_non_trivial_else"
    TL_PASS_PROFILE = "tl.pass_profile"
    TL_PASS_PROFILE_THRESHOLD_MS = "tl.pass_profile_threshold_ms"
    TL_REDUCER_FORCE_BASELINE = "tl.reducer_force_baseline"
    TL_SIMPLIFY = "tl.Simplify"
    TL_SIMPLIFY_APPLY_CONSTRAINTS_TO_BOOLEAN_BRANCHES = "apply_constraints_to_boolean_branches"
    TL_SIMPLIFY_CONVERT_BOOLEAN_TO_AND_OF_ORS = "convert_boolean_to_and_of_ors"
    TL_SIMPLIFY_ENABLE_LET_INLINE = "enable_simplify_let_inline"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_PROVE_CONDITIONAL = "propagate_knowns_to_prove_conditional"
    TL_SIMPLIFY_PROPAGATE_KNOWNS_TO_SIMPLIFY_EXPRESSIONS = "propagate_knowns_to_simplify_expressions"
    TL_SIMPLIFY_TRANSITIVELY_PROVE_INEQUALITIES = "transitively_prove_inequalities"
    TL_STORAGE_REWRITE_DETECT_INPLACE = "tl.storage_rewrite_detect_inplace"


# The field of Options that a key sets, and the value that it gets when the key is true.
_SWITCHES = {
    PassConfigKey.TL_ENABLE_FAST_MATH: ("fast_math", True),
    PassConfigKey.TL_DISABLE_FAST_MATH: ("fast_math", False),
    PassConfigKey.TL_DISABLE_THREAD_STORAGE_SYNC: ("barriers", False),
    PassConfigKey.DISABLE_VECTORIZE: ("vectorize", False),
    PassConfigKey.TIR_DISABLE_VECTORIZE: ("vectorize", False),
    PassConfigKey.DISABLE_SWIZZLE: ("swizzle", False),
    PassConfigKey.DISABLE_ASYNC_COPY: ("async_copy", False),
    PassConfigKey.TL_ENABLE_ASYNC_COPY: ("async_copy", True),
    PassConfigKey.TIR_USE_ASYNC_COPY: ("async_copy", True),
    PassConfigKey.DISABLE_TENSOR_CORES: ("tensor_cores", False),
    PassConfigKey.DISABLE_SWAP_OPERANDS: ("swap_operands", False),
    PassConfigKey.DISABLE_HOLD_OPERANDS: ("hold_operands", False),
    PassConfigKey.DISABLE_UNPACK_PAIRS: ("unpack_pairs", False),
    PassConfigKey.DISABLE_EARLY_LOADS: ("early_loads", False),
    PassConfigKey.DISABLE_TMA: ("tma", False),
    PassConfigKey.TL_DISABLE_TMA_LOWER: ("tma", False),
    PassConfigKey.DISABLE_WGMMA: ("wgmma", False),
    PassConfigKey.TL_DISABLE_WGMMA: ("wgmma", False),
    PassConfigKey.DISABLE_WARP_SPECIALIZE: ("warp_specialize", False),
    PassConfigKey.TL_DISABLE_WARP_SPECIALIZED: ("warp_specialize", False),
    PassConfigKey.DISABLE_REDUCE_SCATTER: ("reduce_scatter", False),
    PassConfigKey.DISABLE_ROW_CLUSTERS: ("row_clusters", False),
    PassConfigKey.DISABLE_MATRIX_LOADS: ("matrix_loads", False),
    PassConfigKey.DISABLE_MIXED_TMA_STORES: ("mixed_tma_stores", False),
    PassConfigKey.DISABLE_EXTRA_STAGES: ("extra_stages", False),
    PassConfigKey.DISABLE_PERSISTENT: ("persistent", False),
    PassConfigKey.DISABLE_MULTICAST: ("multicast", False),
    PassConfigKey.DISABLE_STAGED_STORES: ("staged_stores", False),
    PassConfigKey.DISABLE_STORE_WARPS: ("store_warps", False),
    PassConfigKey.DISABLE_GATHERS: ("gathers", False),
    PassConfigKey.DISABLE_REALIGN: ("realign", False),
    PassConfigKey.DISABLE_DENSE_STORES: ("dense_stores", False),
    PassConfigKey.DISABLE_EXTRA_THREADS: ("extra_threads", False),
    PassConfigKey.DISABLE_SKIP_MASKS: ("skip_masks", False),
    PassConfigKey.DISABLE_OVERLAP_GEMMS: ("overlap_gemms", False),
    PassConfigKey.DISABLE_PING_PONG: ("ping_pong", False),
    PassConfigKey.DISABLE_SHORT_EXPONENTIALS: ("short_exponentials", False),
    PassConfigKey.DISABLE_LAUNCH_SIZES: ("launch_sizes", False),
    PassConfigKey.DISABLE_CACHED_REREADS: ("cached_rereads", False),
    PassConfigKey.DISABLE_LONGEST_FIRST: ("longest_first", False),
    PassConfigKey.DISABLE_TMA_REDUCE: ("tma_reduce", False),
    PassConfigKey.DISABLE_SMALL_TILES: ("small_tiles", False),
    PassConfigKey.DISABLE_CHAINED_LAUNCHES: ("chained_launches", False),
}


# These say how TileLang builds and logs.
_IDLE_KEYWORDS = ("execution_backend", "target_host", "verbose", "debug_root_path")
# These flags of nvcc's, and of ptxas's, decide speed, diagnostics, the host's code, or what the compiler lets pass.
_IDLE_FLAG = re.compile(
    r"-O\d|-w|-W[\w+-]+(=[\w-]+)?|--?expt-[\w-]+|--?extended-lambda|-lineinfo|--generate-line-info|-[gGv]|--verbose"
    r"|--?extra-device-vectorization|--?res(ource)?-usage|--?keep|-m64|-[lL].+|-fPIC|--?disable-warnings"
    r"|--?allow-unsupported-compiler|--?forward-unknown-[\w-]+|-src-in-ptx|--source-in-ptx"
)
_IDLE_PTXAS_FLAG = re.compile(
    r"-v|--verbose|-O\d|--opt-level=\d|--?warn-[\w-]+|--register-usage-level=\d+|--?maxrregcount=\d+"
    r"|--?allow-expensive-optimizations=\w+|-w|--disable-warnings"
)
# A flag's value may be the next word. It may be joined to a flag of one letter, and else follow an equals sign.
_IDLE_VALUED = "Xcompiler compiler-options Xcudafe diag-suppress ccbin compiler-bindir keep-dir threads maxrregcount"
_ARCHITECTURES = "arch gpu-architecture gencode generate-code"  # the GPU decides that
_OF_NVRTC = "ftz prec-div prec-sqrt fmad"
_VALUED = "Xptxas ptxas-options std define-macro undefine-macro include-path isystem include pre-include"
_ESCAPE = "" if os.name == "nt" else "\\"  # on Windows a backslash parts folders
_VALUED_FLAG = re.compile(
    rf"--?({'|'.join(f'{_VALUED} {_IDLE_VALUED} {_ARCHITECTURES} {_OF_NVRTC}'.split())})(?:=(.*))?|-([DUI])=?(.*)"
)
_MACRO = re.compile(r"([A-Za-z_]\w*)(\([\w\s,.]*\))?(?:=(.*[^\\]|))?", re.ASCII)
_STANDARDS = ("c++17", "c++20")  # the bundled headers need the first


def options_from(pass_configs: Mapping[str, object] | None, /, **keywords: object) -> Options:
    """Where two keys disagree about a fast path, it is off."""
    if pass_configs is not None and not isinstance(pass_configs, Mapping):
        raise CompileError(f"pass_configs must be a dict, not {type(pass_configs).__name__}")
    configs = {_key(name): value for name, value in (pass_configs or {}).items()}
    flags = {
        PassConfigKey.TL_DEVICE_COMPILE_FLAGS.value: configs.pop(PassConfigKey.TL_DEVICE_COMPILE_FLAGS, None),
        "compile_flags": keywords.pop("compile_flags", None),
    }
    if unknown := keywords.keys() - set(_IDLE_KEYWORDS):
        raise CompileError(f"`{min(unknown)}` is not an option; give out_idx, target, arch or pass_configs")
    fields: dict[str, Any] = {}
    for key, value in configs.items():
        _apply_key(fields, key, value)
    for option, given in flags.items():
        for flag, value in _split(option, given):
            if not _apply_flag(fields, flag, value):
                raise CompileError(
                    f"{option} has {f'{flag} {value}'.strip()!r}, which pytile cannot honour; leave it out. "
                    "It takes -D, -U, -I, -include, -std=c++17, -std=c++20, --use_fast_math, --ftz, --fmad, "
                    "--prec-div and --prec-sqrt"
                )
    return Options(**fields, stated=frozenset(fields))


def _apply_key(fields: dict[str, Any], key: PassConfigKey, value: object) -> None:
    if key in _SWITCHES:
        if not isinstance(value, (int, np.integer, np.bool_)) or value not in (0, 1):
            raise CompileError(f"pass_configs[{key.value!r}] must be True or False, not {value!r}")
        field, when_true = _SWITCHES[key]
        fields[field] = fields.get(field, True) and bool(value) == when_true
    elif key is PassConfigKey.TL_CONFIG_INDEX_BITWIDTH and value is not None:
        if value not in (32, 64):
            raise CompileError(f"pass_configs[{key.value!r}] must be 32 or 64, not {value!r}")
        fields["wide"] = value == 64
    elif key is PassConfigKey.TL_PTXAS_REGISTER_USAGE_LEVEL and value is not None:
        if not isinstance(value, (int, np.integer)) or not 0 <= value <= 10:
            raise CompileError(f"pass_configs[{key.value!r}] must be from 0 to 10, not {value!r}")
        fields["nvrtc_flags"] = (f"--ptxas-options=--register-usage-level={int(value)}",)
    elif key is PassConfigKey.TIR_ADD_LOWER_PASS and value:
        raise CompileError(f"pytile cannot run the TVM passes of {key.value!r}; write their effect in the kernel")


def _split(option: str, given: object) -> Iterator[tuple[str, str]]:
    """Each flag of a string or a list of strings, with its value."""
    lexer = shlex.shlex(" ".join(map(str, given if isinstance(given, (list, tuple)) else [given or ""])), posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", _ESCAPE
    try:
        words = iter(list(lexer))
    except ValueError as error:
        raise CompileError(f"{option} cannot be split as a shell would: {error}") from None
    for word in words:
        match = _VALUED_FLAG.fullmatch(word)
        yield (f"-{match[1] or match[3]}", match[2] or match[4] or next(words, "")) if match else (word, "")


def _apply_flag(fields: dict[str, Any], flag: str, value: str) -> bool:
    """Whether the flag is honoured, or has nothing to honour."""
    match flag:
        case "--use_fast_math" | "-use_fast_math":
            fields["fast_math"] = True
        case "-std" if value in _STANDARDS:
            fields["standard"] = value
        case "-D" | "-define-macro" | "-U" | "-undefine-macro" if macro := _MACRO.fullmatch(value):
            name, parameters, text = macro.groups()
            lines = f"#undef {name}\n"
            if flag in ("-D", "-define-macro"):
                lines += f"#define {name}{parameters or ''} {1 if text is None else text}\n"
            fields["directives"] = fields.get("directives", "") + lines
        case "-I" | "-include-path" | "-isystem" if value:
            fields["include_paths"] = (*fields.get("include_paths", ()), *map(os.path.abspath, value.split(",")))
        case "-include" | "-pre-include" if value:
            files = (os.path.abspath(name) if os.path.isfile(name) else name for name in value.split(","))
            fields["includes"] = (*fields.get("includes", ()), *files)
        case _ if flag[1:] in _OF_NVRTC.split():
            fields["nvrtc_flags"] = (*fields.get("nvrtc_flags", ()), f"-{flag}={value}")
            return value in ("true", "false")
        case _ if flag[1:] in f"{_IDLE_VALUED} {_ARCHITECTURES}".split():
            return bool(value)
        case "-Xptxas" | "-ptxas-options":
            return all(map(_IDLE_PTXAS_FLAG.fullmatch, re.split(r"[,\s]+", value)))
        case _:
            return bool(_IDLE_FLAG.fullmatch(flag))
    return True


def _key(name: object) -> PassConfigKey:
    try:
        return PassConfigKey(name)
    except ValueError:
        (nearest,) = difflib.get_close_matches(str(name).lower(), [key.value for key in PassConfigKey], 1, cutoff=0)
        raise CompileError(f"{name!r} is not a key of pass_configs; the nearest is {nearest!r}") from None
