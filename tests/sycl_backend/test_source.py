"""A kernel's text is assembled from .cl files, and errors in it point back to those files."""

import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from sycl_backend import Error, Kernel, constants, open_device, read_cl, scoped
from sycl_backend.source import defined_names
from tests.support.devices import fresh_device

STYLE = Path(__file__).parents[2] / ".clang-format"
CLANG_FORMAT = Path(sysconfig.get_path("scripts"), "clang-format")

DEFINITIONS = """\
#define SIZE 4
#define SHARED_PARAMETERS global const float *restrict input, global float *restrict output, int count
typedef struct { int first; float values[SIZE] ALIGNED; } Pair;
typedef struct Tagged { struct { int inner; } nested; } Outer;
typedef global const uchar *block_t;
typedef float row_t[SIZE];
typedef short vector_t __attribute__((ext_vector_type(SIZE)));
enum { FIRST, SECOND = MAX(SIZE, LANES), THIRD };
constant uchar TABLE[SIZE] = {1, 2, 3, 4};
INLINE global const float *find_row(global const float *rows, int index) { const int unused = 0; return rows; }
NOINLINE __attribute__((overloadable)) float16 widen(float x) { return x; }
TASK void run(int task, SHARED_PARAMETERS, global const unsigned char *bytes, float factor) {}
"""
DEFINED = "SIZE SHARED_PARAMETERS Pair Tagged Outer block_t row_t vector_t FIRST SECOND THIRD TABLE find_row widen run"


def read_written(folder, name, text):
    (folder / f"{name}.cl").write_text(text)
    return read_cl(str(folder / "module.py"), name)


@pytest.mark.parametrize("columns", [120, 60, 30])
def test_definitions_and_parameters_are_found_however_clang_format_wraps_them(columns, tmp_path):
    (tmp_path / ".clang-format").write_text(re.sub(r"ColumnLimit: \d+", f"ColumnLimit: {columns}", STYLE.read_text()))
    (tmp_path / "wrapped.cl").write_text(DEFINITIONS)
    subprocess.run([CLANG_FORMAT, "-i", tmp_path / "wrapped.cl"], check=True)
    text = read_cl(str(tmp_path / "module.py"), "wrapped")

    assert defined_names(text) == set(DEFINED.split())
    assert [(parameter.declaration, parameter.name) for parameter in Kernel("run", text).parameters] == [
        ("global const float *restrict", "input"),
        ("global float *restrict", "output"),
        ("int", "count"),
        ("global const unsigned char *", "bytes"),
        ("float", "factor"),
    ]


@pytest.mark.parametrize("family", ["cpu", "gpu"])
def test_a_compiler_error_names_the_file_and_the_line(family, tmp_path):
    first = read_written(tmp_path, "first", "// A comment.\nINLINE void helper(void) {}\n")
    # The file has the kernel's name, which gets a prefix in a CPU's program. The file's name must not.
    second = read_written(tmp_path, "broken", "/* Two\n   lines. */\nTASK void broken(int task) {\n    missing;\n}\n")
    device = open_device("cpu") if family == "cpu" else fresh_device()
    with pytest.raises(Error, match=r": broken\.cl:4:5: error: .*missing"):
        device.programs.containing([Kernel("broken", constants(SIZE=4), first, second)])


def test_a_file_is_named_by_its_path_in_the_project():
    text = scoped("prefix_", read_cl(__file__, "hold"))
    assert '"tests/sycl_backend/hold.cl"' in text


@pytest.mark.parametrize("macro", ["REPEAT", "ON_GPU_REPEAT"])
def test_repeat_past_16_steps_is_a_compile_error(macro):
    def build(count):
        text = f"TASK void fill(int task, global int *out) {{ {macro}(i, {count}, out[i] = i); }}\n"
        fresh_device().programs.containing([Kernel("fill", text)])

    build(16)
    with pytest.raises(Error, match="REPEAT has at most 16 steps"):
        build(17)
