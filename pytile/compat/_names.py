"""Which of pytile's names each of TileLang's and TVM's stands for, and what to use instead of the rest."""

from __future__ import annotations

import re

ROOTS = ("tilelang", "tvm")
_HOST, _TVM, _LAYOUTS = "pytile.compat._host", "pytile.compat._tvm", "pytile.compat._layouts"
_EMITTER, _SPARSE, _INDEX_MAPS = "pytile.compat._emitter", "pytile.compat._sparse", "pytile.compat._mma_layouts"
_TARGETS, _BUFFERS = "pytile.compat._targets", "pytile.compat._buffers"
_LANGUAGE = {
    "pytile.language": "*",
    "pytile.compat._classes": "*",
    "pytile.compat._expressions": "*",
    "pytile.compat._reductions": "*",
    _BUFFERS: "BufferLoad buffer_store",
    "pytile.compat._language": "*",
    "pytile.compat._threads": "*",
    "pytile.compat._control": "*",
    "pytile.compat._programs": "*",
    "pytile.compat._pointers": "*",
    "pytile.compat._calls": "*",
    "pytile.compat._schedules": "*",
    "pytile.compat._role_schedules": "*",
    "pytile.compat._tiles": "*",
    "pytile.compat._copies": "*",
    "pytile.compat._pipelines": "*",
    "pytile.compat._dtypes": "*",
    "pytile.compat._gemms": "*",
    "pytile.compat._mma": "*",
    "pytile.compat._wgmma_emitter": "*",
    _EMITTER: "*",
    _INDEX_MAPS: "get_ldmatrix_offset get_mma_micro_size mma_store_index_map",
    _LAYOUTS: "get_swizzle_layout make_mma_swizzle_layout PartialFragment",
}
_AUTOTUNER = {
    "pytile.autotuner": "set_autotune_inputs get_autotune_inputs",
    "pytile.compat._tuner": "autotune AutoTuner AutotuneResult",
}
# TVM's own functions of scalars are those of `T`. So are its names for other things, which mean the same or nothing.
_TIR = {
    **_LANGUAGE,
    "pytile.compat._calls": "call_intrin Op",
    _TVM: "const convert all any",
    _BUFFERS: "Buffer BufferLoad BufferRegion",
}
_TENSORS = {
    _HOST: "torch_assert_close map_torch_type is_float8_dtype get_tensor_supply",
    "pytile.profiler": "TensorSupplyType",
}
_INTRINSICS = {_LAYOUTS: "get_swizzle_layout make_mma_swizzle_layout", _EMITTER: "*", _INDEX_MAPS: "*"}
_INTRINSICS_FILES = """
    layout layout.utils layout.mma_layout sparse_layout macro macro.mma_macro_generator macro.mma_sp_macro_generator
"""
_METADATA = {_SPARSE: " ".join(f"make_cutlass_metadata_layout{arch}" for arch in ("", "_sm8x", "_sm90"))}
_DRIVER = {
    _TARGETS: """get_num_sms get_max_dynamic_shared_size_bytes get_shared_memory_per_block get_registers_per_block
        get_device_name get_device_attribute get_persisting_l2_cache_max_size get_cuda_device_properties"""
}
_ARCH = {
    _TARGETS: """CUDA TileDevice=CUDA auto_infer_current_arch=CUDA get_arch=CUDA is_cuda_arch=is_cuda is_ada_arch
        is_volta_arch=is_volta is_ampere_arch is_hopper_arch=is_hopper has_mma_support=have_bf16 is_cdna_arch=_never"""
}
_CUDA_TARGET = {
    _TARGETS: """check_cuda_availability target_is_cuda=is_cuda target_is_volta=is_volta target_is_turing=is_turing
        target_is_ampere=is_ampere target_is_hopper=is_hopper target_is_sm120=is_sm120 target_has_async_copy=have_bf16
        target_has_ldmatrix=has_ldmatrix target_has_stmatrix=have_tma target_has_bulk_copy=have_tma"""
}
_OTHER_TARGETS = "check_hip_availability=_never target_is_gfx950=_never target_is_cdna=_never target_is_hip=_never"
_JIT = {_HOST: "JITKernel jit compile par_compile", "pytile.api.jit": "JITImpl=JITFunction"}
_CACHE = "enable_cache disable_cache clear_cache is_cache_enabled"
_SCOPES = {
    _BUFFERS: "is_global is_shared is_fragment is_local is_local_var retrieve_shape retrieve_dtype get_buffer_elems"
}
_PARAMS = {"pytile.profiler._inputs": "KernelParam=Param"}
_POLICY = {"pytile.language": "GemmWarpPolicy"}
_ERRORS = {"pytile": "TVMError=Error InternalError=Error"}
# The files in which TileLang defines the names of `T`. Here each has them all.
_LANGUAGE_FILES = {
    "tilelang.language": """allocate annotations atomic builtin common copy_op customize eager eager.builder
        fill_op gemm_op kernel logical loop math_intrinsics meta proxy reduce_op scan_op symbolics tile_schedule
        tir tir.ir tir.op utils experimental experimental.gemm_sp_op""",
    "tilelang.cuda.language": """atomic cluster copy_op gemm_op intrinsics kernel loop math pdl random reduce_op tir
        warpgroup""",
}

# For each module, its names by the module that has them: "name", "name=original", "name=." for that module itself,
# or "*" for all that it exports.
MODULES: dict[str, dict[str, str]] = {
    "tilelang": {
        "pytile": "PassConfigKey",
        "pytile.compat._tuner": "autotune",
        "pytile.profiler": "Profiler TensorSupplyType",
        "pytile.language": "Layout",
        _HOST: f"__version__ JITKernel jit compile par_compile cdiv next_power_of_2 {_CACHE} logger set_log_level",
        _LAYOUTS: "Fragment",
        _TVM: "DataType",
        "tvm": "tvm=.",
        "tilelang.language.dtypes": "dtypes=.",
    },
    "tilelang.autotuner": _AUTOTUNER,
    "tilelang.autotuner.capture": _AUTOTUNER,
    "tilelang.autotuner.param": {"pytile.compat._tuner": "AutotuneResult"},
    "tilelang.autotuner.tuner": _AUTOTUNER,
    "tilelang.backend": {},
    "tilelang.backend.target": {_TARGETS: "determine_target Target"},
    "tilelang.cache": {_HOST: _CACHE},
    "tilelang.carver": {_TARGETS: "CUDA"},
    "tilelang.carver.arch": _ARCH,
    "tilelang.carver.arch.cuda": _ARCH,
    "tilelang.carver.arch.driver": _DRIVER,
    "tilelang.carver.arch.driver.cuda_driver": _DRIVER,
    "tilelang.contrib": {},
    "tilelang.contrib.nvcc": {
        _TARGETS: """get_target_compute_version parse_compute_version get_target_arch get_cuda_version find_cuda_path
            have_fp16 have_int8 have_tensorcore have_bf16 have_fp8 have_tma have_pdl=have_tma have_mbarrier=have_tma
            is_hopper"""
    },
    "tilelang.cuda": {},
    "tilelang.cuda.intrinsics": _INTRINSICS,
    **{f"tilelang.cuda.intrinsics.{name}": _INTRINSICS for name in _INTRINSICS_FILES.split()},
    "tilelang.cuda.intrinsics.macro.wgmma_macro_generator": {
        "pytile.compat._wgmma_emitter": "TensorCoreIntrinEmitter=WGMMATensorCoreIntrinEmitter select_wgmma_inst_n"
    },
    "tilelang.cuda.intrinsics.macro.wgmma_sp_macro_generator": {"pytile.compat._wgmma_emitter": "*"},
    "tilelang.cuda.intrinsics.layout.mma_sp_layout": {
        _INDEX_MAPS: "*",
        _SPARSE: "ldmatrix_trans_32x8_to_shared_16x16_layout",
    },
    "tilelang.cuda.language": _LANGUAGE,
    "tilelang.cuda.target": _CUDA_TARGET,
    "tilelang.dtypes": _LANGUAGE,
    "tilelang.engine": _PARAMS,
    "tilelang.engine.param": _PARAMS,
    "tilelang.env": {_HOST: f"TILELANG_CACHE_DIR {_CACHE}", _TARGETS: "CUDA_HOME", "tilelang.env": "env=."},
    "tilelang.intrinsics": _INTRINSICS,
    **{f"tilelang.intrinsics.{name}": _INTRINSICS for name in ("mma_layout", "mma_macro_generator", "utils")},
    "tilelang.jit": _JIT,
    "tilelang.jit.kernel": _JIT,
    "tilelang.language": _LANGUAGE,
    "tilelang.language.dtypes": {**_LANGUAGE, "pytile.compat._torch_dtypes": "_TORCH_DTYPE_TO_STR"},
    "tilelang.language.fp8": {_HOST: "determine_fp8_type determine_torch_fp8_type"},
    "tilelang.layout": {"pytile.language": "Layout", _LAYOUTS: "*", **_METADATA},
    "tilelang.layout.gemm_sp": _METADATA,
    "tilelang.math": {_HOST: "cdiv next_power_of_2"},
    "tilelang.profiler": {**_TENSORS, "pytile.profiler": "*", **_PARAMS},
    "tilelang.profiler.bench": {"pytile.profiler": "do_bench"},
    "tilelang.rocm": {},
    "tilelang.rocm.target": {_TARGETS: _OTHER_TARGETS},
    "tilelang.testing": {"pytile.compat._testing": "*", _HOST: "torch_assert_close"},
    "tilelang.tileop": _POLICY,
    "tilelang.tileop.base": _POLICY,
    "tilelang.tools": {"pytile.compat._analysis": "Analyzer AnalysisResult"},
    "tilelang.transform": {"pytile": "PassConfigKey", _HOST: "simplify_prim_func"},
    "tilelang.transform.pass_config": {"pytile": "PassConfigKey"},
    "tilelang.transform.simplify": {_HOST: "simplify_prim_func apply_simplify"},
    "tilelang.utils": {**_TENSORS, **_SCOPES},
    "tilelang.utils.device": {
        _TARGETS: "get_max_dynamic_shared_memory get_current_device device_synchronize get_available_cpu_count"
    },
    "tilelang.utils.language": _SCOPES,
    "tilelang.utils.sparse": {_SPARSE: "*", _INDEX_MAPS: "get_e_factor get_e_replicate_factor"},
    "tilelang.utils.target": {_TARGETS: f"determine_target Target {_CUDA_TARGET[_TARGETS]} {_OTHER_TARGETS}"},
    "tilelang.utils.tensor": _TENSORS,
    "tilelang.version": {_HOST: "__version__"},
    "tvm": {_TVM: "DataType", **_ERRORS},
    "tvm.error": _ERRORS,
    "tvm.ir": {"pytile.compat._language": "PrimExpr", "pytile.compat._calls": "Op"},
    "tvm.runtime": {_TVM: "DataType convert const"},
    "tvm.target": {_TARGETS: "Target"},
    "tvm.testing": {"pytile.compat._testing": "*"},
    "tvm.tir": _TIR,
    "tvm.tirx": _TIR,
}
for _package, _files in _LANGUAGE_FILES.items():
    MODULES = {**{f"{_package}.{file}": _LANGUAGE for file in _files.split()}, **MODULES}
MODULES |= {f"tvm.{tir}.{file}": _TIR for tir in ("tir", "tirx") for file in ("expr", "op")}
MODULES |= {f"tilelang.layout.{file}": MODULES["tilelang.layout"] for file in ("fragment", "layout", "swizzle")}

_ALTERNATIVES = {
    r"tilelang\..*register_\w+_postproc.*": "the generated text is pytile's own; T.import_source adds CUDA C to it",
    r"tilelang\.(lower|engine.*)": "use tilelang.compile, and read get_kernel_source(), get_ptx() or explain()",
    r"tilelang\.carver\..*": "list the configurations yourself, and give them to tilelang.autotune",
    r"T\.(ptx_wgmma|initialize_wgmma|increase_descriptor|compute_gmma).*": "use T.wgmma_gemm, which makes descriptors",
    r"T\.tvm_(b?mma_sync|\w+_matrix_sync|fill_fragment)": "use T.gemm, or T.ldmatrix and T.mma on local arrays",
    r"tilelang(\.cuda)?\.intrinsics.*|T\.(ptx_mma|mma_|tcgen05|gemm_|alloc_tmem).*": (
        "use T.gemm, which chooses the instructions and layouts"
    ),
    r"tilelang\.(transform|analysis|ir|tileop|tools).*": "a kernel's explain() shows what the compiler did",
    r"tilelang\.(rocm|metal|webgpu|ascend|cpu).*": "its target is CUDA, and PYTILE_BACKEND=interpret runs on the CPU",
    r"T\.(ptx_cp_async_bulk|tma_.*|create_tma_descriptor)": "use T.tma_copy, which makes its own descriptor",
    r"T\.(create_barriers|ptx_init_barrier_thread_count|ptx_wait_barrier)": "use T.alloc_barrier and T.barrier_wait",
    r"T\.u?int[12]": "pack the values in uint8, and take them apart with shifts and masks",
    r"T\.(launch_thread|env_thread|axis|where|init)": "TVM's blocks and schedules are not here; write a T.Kernel",
    r"tvm\..*": "it has no TVM, apart from DataType and the scalar names of tirx; write with T.* instead",
}
ALTERNATIVES = {re.compile(pattern): advice for pattern, advice in _ALTERNATIVES.items()}
