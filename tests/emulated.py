"""The CPU library cross-compiled for 64-bit Arm and run under qemu-user, as a backend for this process's tensors."""

import ctypes
import functools
import mmap
import os
import platform
import struct
import subprocess
import sys
import tempfile

import pytest
from native_builds import build_cpu

from mxquant.backends import abi
from mxquant.backends.cpu import CpuKernels
from mxquant.formats import ELEMENTS

NAME = "neon-qemu"
BACKENDS = [pytest.param(NAME, marks=pytest.mark.slow)] if platform.machine() == "x86_64" else []
COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
_ADDRESS, _SIZE = 0x2000_0000_0000, 1 << 30
_MAP_FIXED_NOREPLACE = 0x100000


def _dense_bytes(dense):
    return dense.outer * dense.length * dense.inner * (2 if dense.dtype else 4)


class Library:
    """Has the C interface's functions. Each copies its buffers to an arena that the server shares, and back."""

    def __init__(self, folder):
        self.arena = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.arena.truncate(_SIZE)
        libc = ctypes.CDLL(None)
        libc.mmap.restype, libc.mmap.argtypes = ctypes.c_int64, [ctypes.c_int64] * 6
        access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED_NOREPLACE
        assert libc.mmap(_ADDRESS, _SIZE, access, flags, self.arena.fileno(), 0) == _ADDRESS
        sysroot = os.environ.get("QEMU_LD_PREFIX", "/usr/aarch64-linux-gnu")
        command = [EMULATOR, "-L", sysroot, folder / "serve", folder / "cpu/libmxquant_cpu.so", self.arena.name]
        self.server = subprocess.Popen(
            [*command, str(_ADDRESS), str(_SIZE)], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
        )
        assert self.server.stdout.readline() == b"neon\n"
        self.end, self.copies = _ADDRESS, []

    def _share(self, address, size):
        if not address:
            return 0
        copy = self.end + address % 64
        self.end += size // 64 * 64 + 128
        assert self.end < _ADDRESS + _SIZE
        ctypes.memmove(copy, address, size)
        self.copies.append((address, copy, size))
        return copy

    def _record(self, record, **pointers):
        """Shares a record, and the buffers of the given sizes that its fields point to."""
        copy = type(record).from_address(self._share(ctypes.addressof(record), ctypes.sizeof(record)))
        self.copies.pop()
        for field, size in pointers.items():
            setattr(copy, field, self._share(getattr(record, field), size))
        return ctypes.addressof(copy)

    def _packed(self, packed, rows, length):
        format = abi.Format.from_address(packed.format)
        blocks = rows * -(-length // format.block_size)
        data = blocks * (format.block_size * list(ELEMENTS.values())[format.element].bits // 8 + format.interleaved)
        scales = 4 * rows if format.scale_type == 2 else 0 if format.interleaved else blocks
        tops = 4 * rows if format.rowwise else 4
        return self._record(packed, format=ctypes.sizeof(format), data=data, scales=scales, tensor_scale=tops)

    def _call(self, name, *arguments):
        arguments = [self._record(abi.Context()), *arguments]
        self.server.stdin.write(struct.pack("32s10q", name.encode(), *arguments, *[0] * (10 - len(arguments))))
        status = int(self.server.stdout.readline())
        for address, copy, size in self.copies:
            if ctypes.string_at(address, size) != ctypes.string_at(copy, size):
                ctypes.memmove(address, copy, size)
        self.end, self.copies = _ADDRESS, []
        return status

    def mxq_error(self, status):
        return f"status {status}".encode()

    def mxq_use_huge_pages(self, data, size, is_written):
        """It is only a hint."""

    def mxq_cast(self, _, x, out, rounding):
        signs = 4 * abi.Format.from_address(out.format).block_size
        packed = self._packed(out, x.outer * x.inner, x.length)
        return self._call(
            "mxq_cast", self._record(x, data=_dense_bytes(x)), packed, self._record(rounding, seed=8, signs=signs)
        )

    def mxq_dequantize(self, _, packed, out):
        packed = self._packed(packed, out.outer * out.inner, out.length)
        return self._call("mxq_dequantize", packed, self._record(out, data=_dense_bytes(out)))

    def mxq_fake_quantize(self, _, x, out, format, seed):
        buffers = self._record(x, data=_dense_bytes(x)), self._share(out, _dense_bytes(x))
        return self._call("mxq_fake_quantize", *buffers, self._record(format), self._share(seed, 8))

    def mxq_round_block(self, _, job):
        size, row = job.size, 4 * job.outputs
        inputs = {"target": size * row, "feedback": 4 * size * size, "costs": 4 * size, "scales": job.candidates * row}
        return self._call("mxq_round_block", self._record(job, **inputs, values=size * row, choices=row))

    def mxq_linear(self, _, weight, activations, x, bias, out, rows, inputs, outputs, dtype):
        size = 2 if dtype else 4
        buffers = [
            (activations, ctypes.sizeof(abi.Format)),
            (x, rows * inputs * size),
            (bias, outputs * size),
            (out, rows * outputs * size),
        ]
        shared = [self._share(*buffer) for buffer in buffers]
        return self._call("mxq_linear", self._packed(weight, outputs, inputs), *shared, rows, inputs, outputs, dtype)

    def _move_values(self, values, count):
        values.data = self._share(values.data, count * (2 if values.dtype else 4))

    def _move_matrix(self, matrix, stack=1):
        """Points a record, which is in the arena already, to shared copies of its buffers."""
        rows = stack * matrix.outputs
        if matrix.weight.format:
            matrix.weight = abi.Packed.from_address(self._packed(matrix.weight, rows, matrix.inputs))
        self._move_values(matrix.dense, rows * matrix.inputs)
        self._move_values(matrix.bias, rows)
        matrix.activations = self._share(matrix.activations, ctypes.sizeof(abi.Format))

    def _copy(self, record):
        return type(record).from_address(self._record(record))

    def mxq_layer_linear(self, _, matrix, x, bias, out, rows, dtype):
        matrix = matrix._obj
        return self.mxq_linear(
            _, matrix.weight, matrix.activations, x, bias, out, rows, matrix.inputs, matrix.outputs, dtype
        )

    def mxq_grouped_linear(self, _, stack, x, out, bounds, count, dtype):
        self._move_matrix(stack := self._copy(stack), count)
        size = max(bounds, default=0) * (2 if dtype else 4)
        buffers = self._share(x, size * stack.inputs), self._share(out, size * stack.outputs), self._record(bounds)
        return self._call("mxq_grouped_linear", ctypes.addressof(stack), *buffers, count, dtype)

    def mxq_run_ops(self, _, first, count, step):
        # Records do not say how large each tensor is, so whole storages are shared: those that the callers hold.
        runner, state = sys._getframe(1).f_locals["self"], sys._getframe(2).f_locals.get("self")
        recurrent, groups = (state._recurrent, state._kv._groups) if state else ([], [])
        tensors = [runner._memory, *recurrent, *(group.data for group in groups)]
        storages = [*runner._program.hold(), *(tensor.untyped_storage() for tensor in tensors)]
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
        shared = functools.cache(lambda start: self._share(start, sizes[start]))

        def moved(address, size=0):
            start = next((start for start in sizes if address and start <= address < start + sizes[start]), None)
            return self._share(address, size) if start is None else shared(start) + address - start

        ops, rows = self._copy((abi.Op * count).from_address(ctypes.addressof(first))), step.sequences * step.tokens
        for op in ops:
            op.matrices = matrices = self._copy((abi.Matrix * op.matrix_count)(*op.matrices[: op.matrix_count]))
            for matrix in matrices:
                for field in "data", "scales", "tensor_scale", "format":
                    setattr(matrix.weight, field, moved(getattr(matrix.weight, field), ctypes.sizeof(abi.Format)))
                matrix.activations = moved(matrix.activations, ctypes.sizeof(abi.Format))
            for values in *op.values, *(each for matrix in matrices for each in (matrix.dense, matrix.bias)):
                values.data = moved(values.data)
        step = self._copy(step)
        buffers = zip(runner._addresses, runner._program.slot_widths, strict=True)
        step.buffers = self._pointers([moved(address, 4 * rows * width) for address, width in buffers])
        step.states = self._pointers([moved(tensor.data_ptr()) for tensor in recurrent])
        step.ids = self._copy((ctypes.c_int64 * rows)(*step.ids[:rows])) if step.ids else None
        step.mask, step.last_seen = moved(step.mask, step.sequences * step.mask_pitch), moved(step.last_seen, 4 * rows)
        only = step.caches[:1] if step.caches else []  # A test of one op has no state, and at most one cache.
        step.caches = caches = self._copy(state._kv.records if state else (abi.Cache * len(only))(*only))
        for cache in caches:
            cache.keys, cache.values = moved(cache.keys), moved(cache.values)
        return self._call("mxq_run_ops", ctypes.addressof(ops), count, ctypes.addressof(step))

    def _pointers(self, addresses):
        return self._copy((ctypes.c_void_p * len(addresses))(*addresses))

    def mxq_choose_tokens(self, _, logits, settings, uniforms, tokens):
        logits, settings = self._record(logits, data=_dense_bytes(logits)), self._record(settings)
        uniforms, tokens = uniforms and self._record(uniforms), self._share(ctypes.addressof(tokens), 8 * len(tokens))
        return self._call("mxq_choose_tokens", logits, settings, uniforms or 0, tokens)

    def _rows(self, name, _, dense, data, format):
        width = (-(-dense.length // 4) * 4 if format else dense.length) + 8
        return self._call(
            name, self._record(dense, data=_dense_bytes(dense)), self._share(data, dense.outer * width), format
        )

    mxq_encode_rows = functools.partialmethod(_rows, "mxq_encode_rows")
    mxq_decode_rows = functools.partialmethod(_rows, "mxq_decode_rows")


@functools.cache
def backend():
    target = [
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        f"-DCMAKE_CXX_COMPILER={COMPILER}",
        "-DMXQUANT_ISAS=neon",
    ]
    folder = build_cpu("arm", target, ["mxquant_cpu", "serve"])
    return CpuKernels(NAME, Library(folder), lambda _: None)
