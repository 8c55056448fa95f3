"""Steps that reach memory through an address, or that compute in inline PTX. Each line says what it means."""

from dataclasses import replace

from pytile.core import dtypes


def indirect(d):
    """A tensor under two names, one of them made from its address. Only the kernel may know that one's shape."""
    shape, name = d.shape(), d.name("G")
    tensor = d.input(shape) if d.chance(50) else d.allocate("global", shape, d.dtype(), 64)
    argument, own = d.arguments[tensor.name], tensor.name
    extents = [f"{own}.shape[{axis}]" for axis in range(len(argument["shape"]))]
    if d.chance(25):
        axis = d.between(0, len(extents) - 1)
        extents[axis] = f"T.max({extents[axis]}, bx - 9)"
    start = f'T.access_ptr({own}, "{"rw" if tensor.writable else "r"}")'
    alignment = tensor.dtype.bytes if "offset" in argument or "strides" in argument else 16
    made = f'T.make_tensor({start}, ({", ".join(extents)},), "{tensor.dtype}", {own}.strides, alignment={alignment})'
    d.emit(f"{name} = {made}  # means {own}", "tensor at an address")
    alias = replace(tensor, name=name)
    alias.storage = tensor.storage
    d.scope.buffers += [tensor, alias, alias, alias]


def inline_ptx(d):
    extent, i = d.extent(), d.name("i")
    source = d.input((extent,), dtypes.int32, 64)
    target = d.allocate(d.pick(*d.scopes), (extent,), dtypes.int32, 256)
    x = source.at([i])
    ptx, meaning = d.pick(
        ("mad.lo.s32 %0, %1, 3, %2;", f"{x} * 3 + 5"),
        ("{ .reg .pred p; setp.lt.s32 p, %1, 0; selp.b32 %0, %2, %1, p; }", f"T.if_then_else({x} < 0, 5, {x})"),
        ("lop3.b32 %0, %1, 63, %2, 0xea;", f"{x} & 63 | 5"),
    )
    with d.nested(f"for {i} in T.Parallel({extent})", "inline PTX"):
        d.emit(f'{target.at([i])} = T.asm("{ptx}", {x}, 5, results="int32", pure={d.chance(50)})  # means {meaning}')
    target.unread = True
    d.scope.buffers.append(target)
