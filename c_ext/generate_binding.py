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
    "driver.h",
    "faults.h",
    "explore.h",
    "firmware.h",
    "live.h",
    "scalar.h",
    "trace.h",
]
HEADERS += ["embed.h"]

include_dir, output = sys.argv[1:]
ffi = cffi.FFI()
for header in HEADERS:
    text = Path(include_dir, "hca", header).read_text()
    ffi.cdef(re.sub(r"^#(include|pragma).*", "", text, flags=re.MULTILINE))
ffi.set_source("hca_emu._engine._binding", "".join(f"#include <hca/{header}>\n" for header in HEADERS))
ffi.emit_c_code(output)
