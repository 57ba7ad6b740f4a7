"""What libraries need of the machine, and so may use with no declaration."""

import functools
import os
import shutil
import site
import sys
import sysconfig
from pathlib import Path

from pinfold.guard.policy import real_root

_CODE_FOLDERS = (
    *("/lib", "/lib32", "/lib64", "/usr/lib", "/usr/lib32", "/usr/lib64", "/usr/libexec"),
    *("/usr/local/lib", "/usr/local/lib64", "/usr/local/cuda", "/usr/local/nvidia"),
    *("/opt/rocm", "/opt/amazon", "/opt/hpcx", "/opt/nvidia", "/nix/store", "/.singularity.d"),
    *("/System", "/Library/Developer", "/opt/homebrew"),
)
_DATA_FOLDERS = (
    *("/etc", "/private/etc", "/proc", "/sys", "/dev", "/run/systemd/resolve", "/run/nvidia"),
    *("/usr/include", "/usr/local/include", "/usr/local/share/fonts", "/var/cache/fontconfig"),
    *("/Library/Fonts", "/var/db/timezone", "/var/lib/sss"),
    *(
        f"/usr/share/{name}"
        for name in (
            *("ca-certificates", "crypto-policies", "fontconfig", "fonts", "i18n", "icu"),
            *("locale", "mime", "misc", "nvidia", "pki", "terminfo", "X11", "zoneinfo"),
        )
    ),
)
SHARED_MEMORY = "/dev/shm"
STANDARD_FILES = ("/dev/null", "/dev/zero", "/dev/tty", "/dev/urandom", "/dev/random")
TIME_ZONES = "/usr/share/zoneinfo"
"""The time zone files. `zoneinfo` opens them from C, which looks like its caller's own read."""
SHELLS = ("sh", "bash")
_LIBRARY_PROGRAMS = (
    *SHELLS,
    *("env", "uname", "lscpu", "sysctl", "getconf", "nproc", "file", "ldconfig", "fc-list"),
    *("cc", "c++", "gcc", "g++", "clang", "clang++", "as", "ld", "ar", "objcopy", "openssl"),
    *("nvcc", "ptxas", "nvidia-smi", "system_profiler"),
)
"""The programs that libraries may run, which only describe the machine or compile for it."""
MACHINE_VARIABLES = (
    *("CUDA_", "CUBLAS_", "NVIDIA_", "NCCL_", "ROCR_", "TPU_", "LIBTPU_"),
    *("JAX_", "XLA_", "PYTORCH_", "OMP_", "MKL_", "OPENBLAS_", "RAYON_", "TOKENIZERS_PARALLELISM"),
    *("POLARS_MAX_THREADS", "PJRT_NPROC"),
    *("LD_LIBRARY_PATH", "DYLD_LIBRARY_PATH"),
)
"""The prefixes of the variables that choose devices, threads and kernels, which are placement."""
NETWORK_VARIABLES = (
    *("http_proxy", "https_proxy", "all_proxy", "no_proxy"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
    *("HF_HUB_DOWNLOAD_TIMEOUT", "HF_HUB_ETAG_TIMEOUT", "HF_HUB_DISABLE_XET"),
)
CERTIFICATE_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")
COMPILER_VARIABLES = ("CC", "CXX")


def look_around() -> None:
    """Find the machine's programs and folders now, so that no forked process has to."""
    programs = list(library_programs().values())
    for path in (*python_folders(), *code_folders(programs), *data_folders(programs)):
        real_root(path)


def python_folders() -> list[str]:
    """Return the folders of the interpreter, its packages and the harness."""
    prefixes = {sys.prefix, sys.base_prefix, sys.exec_prefix} - {"/", "/usr", "/usr/local"}
    paths = sysconfig.get_paths()
    named = [paths[name] for name in ("stdlib", "platstdlib", "include")]
    # A .pth file can add another environment's packages.
    added = [path for path in sys.path if path.endswith(("site-packages", "dist-packages"))]
    harness = str(Path(__file__).parents[2])
    return [*prefixes, *named, *site.getsitepackages(), *added, harness]


def library_programs() -> dict[str, str]:
    """Return the path of each program that libraries may run, by name."""
    search = os.pathsep.join([os.environ.get("PATH", ""), os.defpath, "/sbin", "/usr/sbin"])
    names = [*_LIBRARY_PROGRAMS, *filter(None, map(os.environ.get, COMPILER_VARIABLES))]
    paths = {os.path.basename(name): _find_program(name, search) for name in names}
    return {name: os.path.abspath(path) for name, path in paths.items() if path}


@functools.cache
def _find_program(name: str, search: str) -> str | None:
    return shutil.which(name, path=search)


@functools.cache
def _prefix_of(program: str) -> tuple[str, str]:
    """Return the folder under which a program is installed, such as `/usr`, and its real name."""
    real = Path(real_root(program))
    return str(real.parent.parent), real.name


def code_folders(programs: list[str]) -> list[str]:
    """Return the folders with the shared libraries and helpers of the system and these programs."""
    prefixes = {_prefix_of(program)[0] for program in programs}
    beside = [f"{prefix}/{name}" for prefix in prefixes for name in ("lib", "lib64", "libexec")]
    named = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    named += [os.environ.get(name, "") for name in ("CUDA_HOME", "CUDA_PATH")]
    return [*_CODE_FOLDERS, *beside, *filter(os.path.isabs, named)]


def data_folders(programs: list[str]) -> list[str]:
    """Return the folders with the system's settings and tables, and with these programs' own."""
    installed = list(map(_prefix_of, programs))
    program_data = [f"{prefix}/share/{name}" for prefix, name in installed]
    program_data += [f"{prefix}/include" for prefix, _ in installed]
    certificates = filter(None, map(os.environ.get, CERTIFICATE_VARIABLES))
    return [*_DATA_FOLDERS, real_root("/etc/resolv.conf"), *program_data, *certificates]
