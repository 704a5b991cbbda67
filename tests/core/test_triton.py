"""With stand-ins for the two libraries. tests/install has the real ones."""

import shutil
import subprocess
import sys

import pytest

MESA = 'const char *LLVMContextCreate(void) { return "Mesa"; }'
TRITON = """
#include <stdio.h>
const char *LLVMContextCreate(void) { return "Triton"; }
__attribute__((constructor)) static void start(void) { puts(LLVMContextCreate()); }
"""
SCRIPT = """
import contextlib, ctypes
ctypes.CDLL("./mesa.so", ctypes.RTLD_GLOBAL)
{}
with contextlib.suppress(ImportError):  # the stand-in is loaded, but is no module
    import triton._C.libtriton
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gcc"), reason="needs Linux's gcc")
def test_triton_keeps_its_own_llvm_after_mesa_has_loaded(python, tmp_path):
    (tmp_path / "triton/_C").mkdir(parents=True)
    (tmp_path / "triton/__init__.py").touch()
    for name, source in {"mesa.so": MESA, "triton/_C/libtriton.so": TRITON}.items():
        command = ["gcc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / name]
        subprocess.run(command, input=source, text=True, check=True)
    assert python(SCRIPT.format("")).stdout == "Mesa\n"
    assert python(SCRIPT.format("import allweather")).stdout == "Triton\n"
