"""Ways to see what a program compiled to. None needs a GPU."""

import re

import pytile

# What every GPU from sm_80 up can run: cp.async and mma.sync.
PORTABLE = {"tl.disable_wgmma": True, "tl.disable_tma_lower": True, "tl.disable_warp_specialized": True}
AS_ASKED = {"pytile.disable_extra_stages": True, "pytile.disable_extra_threads": True}


def portable(program, **options):
    return pytile.compile(program, pass_configs=PORTABLE | AS_ASKED, **options)


def remarks(kernel, id):
    """The texts of the remarks with this id, one to a line. Look in them for a name, a number or a reason."""
    return "\n".join(remark.text for remark in kernel.remarks if remark.id == id)


def remark_ids(kernel):
    return [remark.id for remark in kernel.remarks]


def fallbacks(kernel):
    """The texts of the remarks that tell of a fast path that declined."""
    return [remark.text for remark in kernel.remarks if remark.fallback]


def fallback_ids(kernel):
    return [remark.id for remark in kernel.remarks if remark.fallback]


def access_widths(kernel, instruction):
    """The sizes, in bytes, of the PTX instructions that begin like "ld.global"."""
    pattern = rf"\b{re.escape(instruction)}(?:\.nc)?(?:\.v(\d))?\.[bfsu](\d+)\s"
    return {int(count or 1) * int(bits) // 8 for count, bits in re.findall(pattern, kernel.get_ptx())}


def barriers(kernel):
    return kernel.get_kernel_source().count("pt::sync()")


def warp_barriers(kernel):
    """Those that lowering has added. A program's own have a mask."""
    return kernel.get_kernel_source().count("pt::sync_warp()")
