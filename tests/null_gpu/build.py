"""Builds the null GPU's library, and gives the variables that turn it on."""

import functools
import hashlib
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import platformdirs
from filelock import FileLock

CARDS = "h100", "a100", "l4", "rtx5090", "b200"
HERE = Path(__file__).parent
SITE = Path(sysconfig.get_path("purelib"))
CUDA = SITE / "nvidia/cu13"
CUTE = SITE / "nvidia_cutlass_dsl/cu13/lib/libcute_dsl_runtime.so"
CACHE = platformdirs.user_cache_path("vllm-overlay") / "null-gpu"
DRIVER = "libcuda.so.1"


def why_unavailable():
    if not shutil.which("g++"):
        return "the null GPU needs g++"
    if not CUDA.exists():
        return "the null GPU needs torch's build for CUDA 13"
    return None


def environment(card="h100", values=True):
    """Without `values` nothing is computed, so models of real sizes can start."""
    folder = _built()
    paths = [folder, HERE.parents[1], *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "NULL_GPU": card,
        "NULL_GPU_VALUES": str(int(values)),
        "LD_PRELOAD": str(folder / DRIVER),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "CUTE_DSL_LIBS": str(folder / "cute" / CUTE.name),
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        # These undo the host platform, and a test's settings for a real GPU.
        "VLLM_OVERLAY_DEVICE": "auto",
        "TRITON_INTERPRET": "0",
        "CUDA_VISIBLE_DEVICES": "0",
        "VLLM_BATCH_INVARIANT": "0",
        # Kernels tuned here must never reach a real GPU's caches.
        **{
            name: str(CACHE / name.lower())
            for name in (
                "VLLM_CACHE_ROOT",
                "TRITON_CACHE_DIR",
                "TORCHINDUCTOR_CACHE_DIR",
                "FLASHINFER_WORKSPACE_BASE",
            )
        },
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "DISABLE_PTXAS_OPT": "1",  # No kernel runs, so none needs to be fast.
        **(
            {"VLLM_MAX_NUM_BAD_WORDS": "6"} if values else {}
        ),  # A program runs for each.
        # These would compile or download kernels of their own.
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "VLLM_USE_DEEP_GEMM": "0",
        "FLASHINFER_NO_DOWNLOAD": "1",
        "VLLM_HAS_FLASHINFER_CUBIN": "1",  # Or vLLM asks NVIDIA's server for them.
        # Or vLLM reports usage, and probes for its own address.
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }


@functools.cache
def _built():
    sources = [(HERE / name).read_bytes() for name in ("driver.cpp", "build.py")]
    folder = CACHE / hashlib.sha256(b"".join([*sources, bytes(SITE)])).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (metadata := folder / "null_gpu-1.dist-info/METADATA").exists():
            _build_driver(folder)
            _redirect_cute(folder)
            metadata.parent.mkdir(exist_ok=True)
            metadata.with_name("entry_points.txt").write_text(
                "[vllm.general_plugins]\nnull_gpu = tests.null_gpu.plugin:register\n"
            )
            metadata.write_text("Metadata-Version: 2.1\nName: null-gpu\nVersion: 1\n")
    return folder


def _run(*command):
    return subprocess.check_output(command, text=True)


def _entry_points():
    libraries = [CUDA / f"lib/lib{x}.so.13" for x in ("cudart", "cublas", "cublasLt")]
    return {
        *re.findall(r" T (_*cu\w+)@", _run("nm", "-D", "--defined-only", *libraries)),
        *re.findall(r"\bcu[A-Z]\w+", (CUDA / "include/cuda.h").read_text()),
        *re.findall(r'FunctionPointer\("(\w+)"', (SITE / "pynvml.py").read_text()),
        "nvmlInit",
    }


def _build_driver(folder):
    """Every call that driver.cpp lacks does nothing, and succeeds."""
    stub = "__attribute__((weak)) int {}() {{ return 0; }}\n"
    (folder / "rest.c").write_text("".join(map(stub.format, sorted(_entry_points()))))
    _run("gcc", "-c", "-fPIC", folder / "rest.c", "-o", folder / "rest.o")
    flags = "-O2", "-shared", "-fPIC", "-std=c++17", f"-I{CUDA}/include"
    inputs = HERE / "driver.cpp", folder / "rest.o"
    _run("g++", *flags, f"-Wl,-soname,{DRIVER}", *inputs, "-o", folder / DRIVER)
    for alias in "libcuda.so", "libnvidia-ml.so.1":
        (folder / alias).unlink(missing_ok=True)
        (folder / alias).symlink_to(DRIVER)


def _redirect_cute(folder):
    """The CuTe DSL links a CUDA runtime of its own. This stands in front of it."""
    names = set(re.findall(r" T _(cu\w+)", _run("nm", "-D", "--defined-only", CUTE)))
    names &= {*_entry_points(), "cudaLaunchKernelEx"}
    bodies = {f"_{name}": f"jmp {name}@PLT" for name in sorted(names)}
    for verb in "init", "unload":
        bodies[f"cuda_dialect_{verb}_library_once"] = "xor %eax, %eax\nret"
    function = ".globl {0}\n.type {0}, @function\n{0}: {1}\n"
    source = "".join(function.format(*item) for item in bodies.items())
    (folder / "cute.s").write_text(f'{source}.section .note.GNU-stack,"",@progbits\n')
    (folder / "cute").mkdir(exist_ok=True)
    links = "-Wl,--no-as-needed", folder / DRIVER, CUTE, f"-Wl,-rpath,{CUTE.parent}"
    _run("gcc", "-shared", folder / "cute.s", *links, "-o", folder / "cute" / CUTE.name)
