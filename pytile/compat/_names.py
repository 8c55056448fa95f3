"""Which of pytile's names each of TileLang's and TVM's stands for, and what to use instead of the rest."""

from __future__ import annotations

import re

ROOTS = ("tilelang", "tvm")
_HOST, _TVM, _LAYOUTS = "pytile.compat._host", "pytile.compat._tvm", "pytile.compat._layouts"
_EMITTER = "pytile.compat._emitter"
_LANGUAGE = {
    "pytile.language": "*",
    "pytile.compat._language": "*",
    "pytile.compat._threads": "*",
    "pytile.compat._programs": "*",
    "pytile.compat._schedules": "*",
    "pytile.compat._tiles": "*",
    _LAYOUTS: "Fragment",
}
_AUTOTUNER = {
    "pytile.autotuner": "set_autotune_inputs get_autotune_inputs",
    "pytile.compat._tuner": "autotune AutoTuner",
}
_TIR = {
    _TVM: "const reinterpret Cast PrimExpr Var IntImm FloatImm all any",
    "pytile.language": "Select Min=min Max=max min max abs floordiv floormod if_then_else call_extern Buffer",
}
_TENSORS = {
    _HOST: "torch_assert_close map_torch_type is_float8_dtype get_tensor_supply",
    "pytile.profiler": "TensorSupplyType",
}
_INTRINSICS = {_LAYOUTS: "get_swizzle_layout make_mma_swizzle_layout", _EMITTER: "TensorCoreIntrinEmitter"}
_DRIVER = {_HOST: "get_num_sms get_max_dynamic_shared_size_bytes=get_max_dynamic_shared_memory"}

# For each module, its names by the module that has them: "name", "name=original", "name=." for that module itself,
# or "*" for all that it exports.
MODULES: dict[str, dict[str, str]] = {
    "tilelang": {
        "pytile": "PassConfigKey",
        "pytile.compat._tuner": "autotune",
        "pytile.profiler": "Profiler TensorSupplyType",
        "pytile.language": "Layout",
        _HOST: """__version__ JITKernel jit compile par_compile cdiv next_power_of_2
            disable_cache enable_cache set_log_level""",
        _LAYOUTS: "Fragment",
        _TVM: "DataType",
        "tvm": "tvm=.",
        "tilelang.language.dtypes": "dtypes=.",
    },
    "tilelang.autotuner": _AUTOTUNER,
    "tilelang.autotuner.capture": _AUTOTUNER,
    "tilelang.autotuner.tuner": _AUTOTUNER,
    "tilelang.backend": {},
    "tilelang.backend.target": {_HOST: "determine_target"},
    "tilelang.carver": {},
    "tilelang.carver.arch": {},
    "tilelang.carver.arch.driver": _DRIVER,
    "tilelang.carver.arch.driver.cuda_driver": _DRIVER,
    "tilelang.contrib": {},
    "tilelang.contrib.nvcc": {_HOST: "get_target_compute_version parse_compute_version"},
    "tilelang.cuda": {},
    "tilelang.cuda.intrinsics": _INTRINSICS,
    "tilelang.cuda.intrinsics.layout": {},
    "tilelang.cuda.intrinsics.layout.mma_layout": _INTRINSICS,
    "tilelang.cuda.intrinsics.macro": {},
    "tilelang.cuda.intrinsics.macro.mma_macro_generator": _INTRINSICS,
    "tilelang.cuda.language": _LANGUAGE,
    "tilelang.env": {_HOST: "TILELANG_CACHE_DIR"},
    "tilelang.jit": {_HOST: "JITKernel jit compile par_compile"},
    "tilelang.language": _LANGUAGE,
    "tilelang.language.dtypes": _LANGUAGE,
    "tilelang.language.fp8": {_HOST: "determine_fp8_type determine_torch_fp8_type"},
    "tilelang.layout": {"pytile.language": "Layout", _LAYOUTS: "*"},
    "tilelang.math": {_HOST: "cdiv next_power_of_2"},
    "tilelang.profiler": {"pytile.profiler": "*"},
    "tilelang.profiler.bench": {"pytile.profiler": "do_bench"},
    "tilelang.rocm": {},
    "tilelang.rocm.target": {_HOST: "check_hip_availability=_never target_is_gfx950=_never target_is_cdna=_never"},
    "tilelang.testing": {"pytile.compat._testing": "*", _HOST: "torch_assert_close"},
    "tilelang.transform": {"pytile": "PassConfigKey", _HOST: "simplify_prim_func"},
    "tilelang.transform.simplify": {_HOST: "simplify_prim_func apply_simplify"},
    "tilelang.utils": _TENSORS,
    "tilelang.utils.device": {_HOST: "get_max_dynamic_shared_memory"},
    "tilelang.utils.target": {_HOST: "determine_target"},
    "tilelang.utils.tensor": _TENSORS,
    "tilelang.version": {_HOST: "__version__"},
    "tvm": {_TVM: "DataType"},
    "tvm.testing": {"pytile.compat._testing": "*"},
    "tvm.tir": _TIR,
    "tvm.tirx": _TIR,
}

_ALTERNATIVES = {
    r"tilelang\.(lower|engine.*)": "use tilelang.compile, and read get_kernel_source(), get_ptx() or explain()",
    r"tilelang\.carver\..*": "list the configurations yourself, and give them to tilelang.autotune",
    r"tilelang(\.cuda)?\.intrinsics.*|T\.(ptx_(mma|ldmatrix|wgmma)|mma_|wgmma_|tcgen05|gemm_|alloc_tmem).*": (
        "use T.gemm, which chooses the instructions and layouts"
    ),
    r"tilelang\.(transform|analysis|ir|tileop|tools).*": "a kernel's explain() shows what the compiler did",
    r"tilelang\.(rocm|metal|webgpu|ascend|cpu).*": "its target is CUDA, and PYTILE_BACKEND=interpret runs on the CPU",
    r"T\.(ptx_cp_async_|tma_).*": "use T.copy in a T.Pipelined loop",
    r"T\.(ldg|stg|lds|sts)\d+|T\.(Ramp|Broadcast|Shuffle|\w+\dx\d+)": "a T.vectorized loop makes wide accesses",
    r"T\.(u?int[124]|float[46]_\w+)": "pack the values in uint8, and take them apart with shifts and masks",
    r"T\.ieee_\w+": "the operators round to nearest, and T.call_extern calls CUDA's functions for other modes",
    r"T\.float8_\w+": "the 8-bit floats are T.float8_e4m3fn and T.float8_e5m2",
    r"tvm\..*": "it has no TVM, apart from DataType and the scalar names of tirx; write with T.* instead",
}
ALTERNATIVES = {re.compile(pattern): advice for pattern, advice in _ALTERNATIVES.items()}
