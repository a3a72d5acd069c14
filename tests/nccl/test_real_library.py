"""NVIDIA's own libnccl and headers, as far as they go with no GPU.

pip install --no-deps nvidia-nccl-cu13
"""

import importlib.metadata
import os
import re
import subprocess
from pathlib import Path

import pytest

import tpcomm
from tests.compiler import COMPILER, ROOT
from tests.nccl import host_library
from tests.nccl.jobs import values
from tests.ranks import run_fresh
from tpcomm import _C
from tpcomm.transports.nccl import library as nccl_library


@pytest.fixture(scope="module")
def wheel():
    try:
        return importlib.metadata.distribution("nvidia-nccl-cu13")
    except importlib.metadata.PackageNotFoundError:
        pytest.skip("needs nvidia-nccl-cu13")


@pytest.fixture(scope="module")
def compile_abi_check(wheel):
    """Gives the compiler's complaints, with `nccl/api.h` looked for in a folder first."""
    try:
        dry_run = ["nvcc", "--dryrun", "-E", "-x", "cu", os.devnull]
        settings = subprocess.run(dry_run, capture_output=True, text=True).stderr
    except FileNotFoundError:
        pytest.skip("needs nvcc, for CUDA's headers")
    cuda = re.search(r'INCLUDES="-I([^"]+)"', settings)[1]
    headers = [f"-isystem{cuda}", f"-isystem{wheel.locate_file('nvidia/nccl/include')}"]

    def complaints(folder):
        source = Path(__file__).with_name("abi_check.cpp")
        includes = f"-I{ROOT / 'csrc'}", f"-iquote{folder}", *headers
        command = [*COMPILER, *includes, "-fsyntax-only", source]
        result = subprocess.run(command, capture_output=True, text=True)
        assert bool(result.returncode) == bool(result.stderr), result
        return result.stderr

    return complaints


def test_the_declarations_agree_with_nvidias_headers(compile_abi_check):
    assert compile_abi_check(ROOT / "csrc") == ""


def test_wrong_declarations_would_be_noticed(compile_abi_check, tmp_path):
    slips = {  # what is changed, into what, and the check that must fail
        "kProd, kMax, kMin": ("kProd, kMin, kMax", "SAME_VALUE(Op::kMax"),
        "size_t, Type, Op, int, Handle": ("size_t, Type, int, Op, Handle", "failed: ncclReduce\n"),
        "cuEventDestroy_v2": ("cuEventDestroy", "failed: cuEventDestroy\n"),
        "int blocking = 1;": ("long blocking = 1;", "SAME_PLACE(blocking"),
    }
    text = (ROOT / "csrc/nccl/api.h").read_text()
    for right, (wrong, _) in slips.items():
        text = text.replace(right, wrong)
    (tmp_path / "nccl").mkdir()
    (tmp_path / "nccl/api.h").write_text(text)
    complaints = compile_abi_check(tmp_path)
    assert [check for _, check in slips.values() if check not in complaints] == []


def in_new_process(body):
    """libnccl is never unloaded, and each id leaves a thread that listens."""
    variables = {host_library.VARIABLE: "", "NCCL_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    return values(run_fresh(1, lambda rank, start: body(), env=variables))[0]


def test_the_library_is_found_and_every_function_resolves(wheel):
    def body():
        library = nccl_library.load()
        ids = {library.unique_id() for _ in range(2)}
        return tpcomm.build_info()["nccl_version"], [len(each) for each in ids], nccl_library.find()

    major, minor, patch = map(int, wheel.version.split(".")[:3])
    # Once a copy is loaded, as torch's is, the bare name finds that one.
    assert in_new_process(body) == (major * 10000 + minor * 100 + patch, [128] * 2, "libnccl.so.2")


def test_its_failure_to_start_is_reported_in_its_own_words(wheel):
    stand_in = host_library.build()

    def body():
        library = nccl_library.load()
        driver = _C.nccl.Driver(stand_in)  # lets the call get as far as NCCL
        comm = _C.nccl.Comm(library, driver, library.unique_id(), 0, 1, None, False, 60.0, None)
        with pytest.raises(tpcomm.CommError, match=r"init: unhandled cuda error.*warning: Cuda"):
            comm.wait_until_started()

    in_new_process(body)


def test_named_without_a_gpu_it_is_refused_before_it_starts(wheel):
    path = str(wheel.locate_file("nvidia/nccl/lib/libnccl.so.2"))

    def body():
        os.environ[host_library.VARIABLE] = path
        with pytest.raises(ValueError, match="the nccl backend needs a GPU"):
            tpcomm.init("nccl", device="cpu")

    in_new_process(body)
