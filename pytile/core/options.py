"""What a compilation depends on besides the program and the target."""

from __future__ import annotations

from dataclasses import dataclass, field, fields, replace


@dataclass(frozen=True)
class Options:
    """The user's switches. `stated` names those that were given, whether or not with their default values."""

    # These can change a result.
    fast_math: bool = False
    barriers: bool = True
    wide: bool = False  # 64-bit indices, however small the tensors are
    standard: str = "c++17"
    directives: str = ""  # what -D and -U say, as lines that go before the user's own C
    includes: tuple[str, ...] = ()  # the files of -include
    include_paths: tuple[str, ...] = ()  # the folders of -I
    nvrtc_flags: tuple[str, ...] = ()  # such as --ftz=true, of which the last for each name counts

    # These change only speed.
    vectorize: bool = True
    realign: bool = True
    dense_stores: bool = True
    swizzle: bool = True
    async_copy: bool = True
    tensor_cores: bool = True
    swap_operands: bool = True
    hold_operands: bool = True
    unpack_pairs: bool = True
    early_loads: bool = True
    tma: bool = True
    wgmma: bool = True
    warp_specialize: bool = True
    row_clusters: bool = True
    reduce_scatter: bool = True
    extra_stages: bool = True
    persistent: bool = True
    multicast: bool = True
    staged_stores: bool = True
    store_warps: bool = True
    gathers: bool = True
    extra_threads: bool = True
    matrix_loads: bool = True
    mixed_tma_stores: bool = True
    skip_masks: bool = True
    overlap_gemms: bool = True
    ping_pong: bool = True
    short_exponentials: bool = True
    longest_first: bool = True
    cached_rereads: bool = True
    tma_reduce: bool = True
    small_tiles: bool = True
    chained_launches: bool = True
    launch_sizes: bool = True

    stated: frozenset[str] = field(default=frozenset(), compare=False, repr=False)

    def over(self, weaker: Options) -> Options:
        """These options where they are stated or not the defaults, and the weaker ones elsewhere. Flags add up."""
        changed = (each.name for each in fields(self) if each.compare and getattr(self, each.name) != each.default)
        chosen = {name: getattr(self, name) for name in (*self.stated, *changed)}
        for name in "directives", "includes", "include_paths", "nvrtc_flags":
            theirs, ours = getattr(weaker, name), getattr(self, name)
            chosen[name] = ours if ours[: len(theirs)] == theirs else theirs + ours
        return replace(weaker, **chosen, stated=self.stated | weaker.stated)


@dataclass(frozen=True)
class Variant:
    """What the arguments of a call have in common with every call that shares its code.

    `unaligned` holds the positions, in `Program.tensors`, of the tensors whose pointer, or one of
    whose run-time strides other than the last, is not a positive multiple of 16 bytes;
    and of those with a run-time shape that is empty, which no tensor map can describe. `aliased`: a tensor
    argument that is written overlaps another. `wide`: some tensor or view reaches `target.WIDE_ELEMENTS`.
    `odd_rows` holds those of the unaligned tensors whose pointer is aligned.
    `emulated`: the code is for the emulator, and checks each axis of an on-chip index.
    """

    unaligned: frozenset[int] = frozenset()
    aliased: bool = False
    wide: bool = False
    emulated: bool = False
    odd_rows: frozenset[int] = frozenset()
