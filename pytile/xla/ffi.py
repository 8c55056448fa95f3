"""XLA's foreign function interface, a C ABI that is served here through ctypes. The structs are those of c_api.h.

Each is declared only as far as it is used: later versions add fields at the end.
"""

from __future__ import annotations

import ctypes
import traceback
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, Structure, byref, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from typing import Any

from pytile.errors import ArgumentError, BackendError, Error

_MAJOR, _OLDEST_MINOR, _NEWEST_MINOR = 0, 1, 4  # the versions in which these structs are known to be as below
_METADATA_EXTENSION, _EXECUTE_STAGE, _COMMAND_BUFFER_COMPATIBLE = 1, 3, 1
_INVALID_ARGUMENT, _INTERNAL = 3, 13
_DATA_WORD = 3  # of an XLA_FFI_Buffer

_HEAD = ("struct_size", c_size_t), ("extension_start", c_void_p)


class _Version(Structure):
    _fields_ = (*_HEAD, ("major", c_int), ("minor", c_int))


class _Metadata(Structure):
    _fields_ = ("struct_size", c_size_t), ("version", _Version), ("traits", c_uint32)


class _Extension(Structure):
    _fields_ = ("struct_size", c_size_t), ("type", c_int), ("next", c_void_p), ("metadata", POINTER(_Metadata))


class _ErrorArguments(Structure):
    _fields_ = (*_HEAD, ("message", c_char_p), ("code", c_int))


class _StreamArguments(Structure):
    _fields_ = (*_HEAD, ("context", c_void_p), ("stream", c_void_p))


_Function = CFUNCTYPE(c_void_p, c_void_p)  # it gives an error, or null


class _Api(Structure):
    _fields_ = (
        *_HEAD,
        ("version", _Version),
        ("internal_api", c_void_p),
        ("create_error", _Function),
        ("read_error", c_void_p),
        ("destroy_error", c_void_p),
        ("register_handler", c_void_p),
        ("get_stream", _Function),
    )


class _Buffers(Structure):
    _fields_ = (*_HEAD, ("size", c_int64), ("types", c_void_p), ("items", POINTER(POINTER(c_size_t))))


class _Attributes(Structure):
    _fields_ = (*_HEAD, ("size", c_int64), ("types", c_void_p), ("names", c_void_p), _Buffers._fields_[-1])


class Frame(Structure):
    """One call of a handler."""

    _fields_ = (
        *_HEAD,
        ("api", POINTER(_Api)),
        ("context", c_void_p),
        ("stage", c_int),
        ("arguments", _Buffers),
        ("results", _Buffers),
        ("attributes", _Attributes),
    )

    def addresses(self) -> list[int]:
        """Those of the operands, and then those of the results."""
        arguments, results = self.arguments, self.results
        return [buffer[_DATA_WORD] for buffer in arguments.items[: arguments.size] + results.items[: results.size]]

    def text(self) -> bytes:
        """The call's one attribute, a string."""
        return ctypes.string_at(*self.attributes.items[0][:2])

    def stream(self) -> int:
        """The CUDA stream that XLA is working on."""
        asked = _StreamArguments(ctypes.sizeof(_StreamArguments), None, self.context)
        if self.api[0].get_stream(byref(asked)):
            raise BackendError("XLA has no stream for this call")
        return asked.stream or 0


def handler(run: Callable[[Frame], None], is_capturable: bool) -> Any:
    """A C function for XLA to call, in any thread; the caller must keep it alive. An exception fails the executable.

    If it `is_capturable`, XLA may record its launches in a CUDA graph, and replay those with no Python.
    """

    def serve(address: int) -> int | None:
        frame = Frame.from_address(address)
        try:
            if frame.extension_start and _answers_query(frame, is_capturable):
                return None
            if frame.stage == _EXECUTE_STAGE:
                run(frame)
        except BaseException as error:  # which ctypes would print, and then give XLA a wild pointer for
            return _failure(frame, error)
        return None

    return _Function(serve)


def _answers_query(frame: Frame, is_capturable: bool) -> bool:
    """On registration, XLA calls a handler with no work, to ask for its version and traits."""
    extension = _Extension.from_address(frame.extension_start)
    if extension.type != _METADATA_EXTENSION:
        return False
    metadata = extension.metadata[0]
    minor = min(frame.api[0].version.minor, _NEWEST_MINOR) if frame.api else _OLDEST_MINOR
    metadata.version = _Version(ctypes.sizeof(_Version), None, _MAJOR, minor)
    metadata.traits = _COMMAND_BUFFER_COMPATIBLE * is_capturable
    return True


def _failure(frame: Frame, error: BaseException) -> int:
    is_ours = isinstance(error, Error)
    text = f"pytile.{type(error).__name__}: {error}" if is_ours else "".join(traceback.format_exception(error))
    code = _INVALID_ARGUMENT if isinstance(error, ArgumentError) else _INTERNAL
    arguments = _ErrorArguments(ctypes.sizeof(_ErrorArguments), None, text.encode(errors="replace"), code)
    return frame.api[0].create_error(byref(arguments))
