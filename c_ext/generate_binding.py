"""Write the C source of the cffi extension. Usage: generate_binding.py INCLUDE_DIR OUTPUT"""

import re
import sys
from pathlib import Path

import cffi

# Each may use the ones before it.
HEADERS = [
    "verbs.h",
    "cause.h",
    "data.h",
    "supervisor.h",
    "faults.h",
    "explore.h",
    "firmware.h",
    "shared.h",
    "trace.h",
    "audit.h",
    "ethernet.h",
    "embed.h",
    "schema.h",
]

ANY_THREAD = {"hca_bind_thread", "hca_close"}  # the collector closes a fabric that was dropped
REFUSE_OTHER_THREADS = """\
  if (x0 && hca_is_bound_elsewhere(x0)) {
    if (large_args_free != NULL) _cffi_free_array_arguments(large_args_free);
    if (hca_is_arena_freed(x0))
      PyErr_SetString(PyExc_ValueError, "the fabric is closed");
    else
      PyErr_SetString(PyExc_RuntimeError, "a fabric in virtual time is for the thread that made it, and its tasks: "
                                          "use fabric.spawn() in place of a thread, or the live_fabric fixture");
    return NULL;
  }
"""
WRAPPER = re.compile(
    r"^(_cffi_f_(\w+)\(PyObject .*?\n)  Py_BEGIN_ALLOW_THREADS\n(.*?)  Py_END_ALLOW_THREADS\n", re.MULTILINE | re.DOTALL
)


def keep_the_gil(wrapper: re.Match[str]) -> str:
    """Engine calls are short, and no other thread may get in between them and Python's checks."""
    head, name, call = wrapper.groups()
    guarded = "\n  struct hca_actor * x0;" in head and name not in ANY_THREAD
    return head + REFUSE_OTHER_THREADS * guarded + call


def expand_schema(match: re.Match[str]) -> str:
    """cffi has no preprocessor. The compiler fills in each `...` from what the real macros of schema.h give."""
    kind, (name, *fields) = match[1].lower(), re.split(r",\s+", match[2])
    extras = ""
    if kind == "request":
        reply, _, *fields = fields
        extras = f"typedef struct hca_{reply}_reply hca_reply_to_{name}; enum {{ hca_{name}_flags = ... }};"
    return f"struct hca_{name}_{kind} {{ {'; '.join([*fields, '...'])}; }}; {extras}"


include_dir, output = sys.argv[1:]
ffi = cffi.FFI()
for header in HEADERS:
    text = Path(include_dir, "hca", header).read_text()
    text = re.sub(r"^#(include|pragma|define \w+\()(.*\\\n)*.*", "", text, flags=re.MULTILINE)
    ffi.cdef(re.sub(r"HCA_(REQUEST|REPLY)\(([^)]*)\);", expand_schema, text))
ffi.set_source("hca_emu._engine._binding", "".join(f"#include <hca/{header}>\n" for header in HEADERS))
ffi.emit_c_code(output)
source, wrappers = WRAPPER.subn(keep_the_gil, Path(output).read_text())
assert wrappers, "this cffi writes its wrappers in a form that generate_binding.py does not know"
Path(output).write_text(source)
