"""kernels/mxquant.h in ctypes, and finding the libraries that export it."""

import ctypes
import functools
import hashlib
import sys
from ctypes import POINTER, c_char, c_char_p, c_double, c_float, c_int32, c_int64, c_void_p
from pathlib import Path
from typing import Any

VERSION = 2
OUT_OF_MEMORY, NOT_FUSED, NEEDS_WORKSPACE = 2, 4, 5

_PACKAGE = Path(__file__).parents[1]


def _fields(*runs: tuple[type, str]) -> list[tuple[str, Any]]:
    """A structure's fields, from pairs of a type and the names that have it."""
    return [(name, kind) for kind, names in runs for name in names.split()]


class Context(ctypes.Structure):
    _fields_ = _fields((c_void_p, "parallel_for stream"), (c_int32, "target all_kernels"))


class Format(ctypes.Structure):
    _fields_ = _fields(
        (c_int32, "element block_size scale_type scale_rule hadamard reciprocal fbgemm interleaved rowwise"),
        (c_float, "fixed_scale"),
        (c_int32, "q5_0"),
    )


class CustomFormat(ctypes.Structure):
    _fields_ = _fields(
        (c_int64, "block_height block_width"),
        (c_int32, "transposed ebits mbits bias max_code twos_complement scale_type scale_rule rounding"),
    )


class Dense(ctypes.Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int64, "outer length inner"), (c_int32, "dtype"))


class Packed(ctypes.Structure):
    _fields_ = _fields((c_void_p, "format data scales tensor_scale"))


class Rounding(ctypes.Structure):
    _fields_ = _fields((c_void_p, "seed signs"), (c_int64, "first_index"), (c_int32, "stochastic"))


class Values(ctypes.Structure):
    _fields_ = _fields((c_void_p, "data"), (c_int32, "dtype"))


class Matrix(ctypes.Structure):
    _fields_ = _fields(
        (Packed, "weight"), (Values, "dense bias"), (c_void_p, "activations"), (c_int64, "inputs outputs")
    )


class Tiling(ctypes.Structure):
    _fields_ = _fields((c_int32, "outputs slice_bits stages splits"))


class Product(ctypes.Structure):
    _fields_ = _fields(
        (Matrix, "matrix"),
        (c_void_p, "x out"),
        (c_int64, "rows groups"),
        (c_void_p, "ends workspace"),
        (c_int64, "workspace_bytes"),
        (c_int32, "dtype"),
        (Tiling, "tiling"),
    )


class Cache(ctypes.Structure):
    _fields_ = _fields((c_void_p, "keys values"), (c_int64, "first capacity"), (c_int32, "format"))


class Operand(ctypes.Structure):
    _fields_ = _fields((c_int32, "buffer width"))


class Op(ctypes.Structure):
    _fields_ = _fields(
        (c_char * 16, "name"),
        (Operand * 5, "inputs"),
        (Operand * 4, "outputs"),
        (c_int64 * 4, "sizes"),
        (c_float * 4, "factors"),
        (Values * 2, "values"),
        (POINTER(Matrix), "matrices"),
        (c_int32, "matrix_count state"),
    )


class Step(ctypes.Structure):
    _fields_ = _fields(
        (POINTER(c_void_p), "buffers"),
        (c_int64, "sequences tokens position"),
        (POINTER(c_int64), "ids"),
        (c_void_p, "mask"),
        (c_int64, "mask_pitch"),
        (c_void_p, "last_seen"),
        (POINTER(Cache), "caches"),
        (POINTER(c_void_p), "states"),
    )


class Sampling(ctypes.Structure):
    _fields_ = _fields((c_float, "temperature"), (c_int64, "top_k"), (c_double, "top_p"), (c_float, "min_p"))


class BlockRounding(ctypes.Structure):
    _fields_ = _fields(
        (c_void_p, "target feedback costs scales values choices"),
        (c_int64, "outputs"),
        (c_int32, "size candidates"),
        (Format, "format"),
    )


_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "mxq_sources": (c_char_p, []),
    "mxq_error": (c_char_p, [c_int32]),
    "mxq_cast": (c_int32, [POINTER(Context), POINTER(Dense), POINTER(Packed), POINTER(Rounding)]),
    "mxq_cast_rows": (c_int32, [POINTER(Context), POINTER(Dense), POINTER(Packed), c_int32]),
    "mxq_dequantize": (c_int32, [POINTER(Context), POINTER(Packed), POINTER(Dense)]),
    "mxq_fake_quantize": (c_int32, [POINTER(Context), POINTER(Dense), c_void_p, POINTER(CustomFormat), c_void_p]),
    "mxq_linear": (c_int32, [POINTER(Context), POINTER(Packed), *[c_void_p] * 4, *[c_int64] * 3, c_int32]),
    "mxq_layer_linear": (c_int32, [POINTER(Context), POINTER(Matrix), *[c_void_p] * 3, c_int64, c_int32]),
    "mxq_grouped_linear": (c_int32, [POINTER(Context), POINTER(Matrix), *[c_void_p] * 3, c_int64, c_int32]),
    "mxq_multiply": (c_int32, [POINTER(Context), POINTER(Product)]),
    "mxq_run_ops": (c_int32, [POINTER(Context), POINTER(Op), c_int64, POINTER(Step)]),
    "mxq_choose_tokens": (c_int32, [POINTER(Context), POINTER(Dense), POINTER(Sampling), c_void_p, c_void_p]),
    "mxq_probe": (c_int32, [POINTER(Context)]),
    "mxq_encode_rows": (c_int32, [POINTER(Context), POINTER(Dense), c_void_p, c_int32]),
    "mxq_decode_rows": (c_int32, [POINTER(Context), POINTER(Dense), c_void_p, c_int32]),
    "mxq_round_block": (c_int32, [POINTER(Context), POINTER(BlockRounding)]),
    "mxq_use_huge_pages": (None, [c_void_p, c_int64, c_int32]),
    "mxq_isa_name": (c_char_p, [c_int32]),
    "mxq_missing_isa": (c_char_p, []),
}


@functools.cache
def sources_digest() -> str:
    """Identifies the kernels that go with this Python code, as kernels/CMakeLists.txt does for each library."""
    kernels = _PACKAGE.parent / "kernels"
    if not (kernels / "mxquant.h").is_file():
        return (_PACKAGE / "kernels.sha256").read_text()
    files = (file for pattern in ("*.h", "*/*.h", "*/*.cpp", "*/*.cu", "*/*.cuh") for file in kernels.glob(pattern))
    digests = sorted(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)
    return hashlib.sha256(";".join(digests).encode()).hexdigest()


def _folders() -> list[Path]:
    """Where libraries may be. A clone's source folder shadows the installed package, so sys.path is searched too."""
    return [_PACKAGE, *(Path(entry, "mxquant") for entry in sys.path)]


def find(name: str) -> Path:
    """The file of library `name` that was built from this code's sources. Raises OSError if there is none."""
    filename = f"libmxquant_{name}.so"
    files = [(folder / filename).resolve() for folder in _folders() if (folder / filename).is_file()]
    if not files:
        raise OSError(f"{filename} was not found in {_PACKAGE} or in an installed copy of mxquant")
    for file in files:
        # The bytes are searched, since opening a library already runs its code.
        if sources_digest().encode() in file.read_bytes():
            return file
    raise OSError(f"{files[0]} was built from other sources than those of {_PACKAGE}")


def build_failure(name: str) -> str:
    """A clause that says why the install left out all or part of library `name`, or "" if it reported nothing."""
    for folder in _folders():
        if (report := folder / f"{name}_not_built.txt").is_file():
            cause = report.read_text(errors="replace").partition("\n")[0]
            return f" (the install reported: {cause}; see {report})"
        if (folder / f"libmxquant_{name}.so").is_file():
            break  # Any later report is about another copy of mxquant.
    return ""


def load(path: Path) -> ctypes.CDLL:
    """Open a library and declare its functions. Raises OSError with the reason if it cannot be used."""
    library = ctypes.CDLL(str(path))
    version = library.mxq_abi_version() if hasattr(library, "mxq_abi_version") else None
    if version != VERSION:
        raise OSError(f"{path} has interface version {version}, but this Python code needs {VERSION}")
    for name, (result, arguments) in _SIGNATURES.items():
        if hasattr(library, name):
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
    return library
