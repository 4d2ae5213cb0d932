"""Where the shim is installed."""

import os

from .._engine import _binding

SHIM = "libhca_verbs.so"
_MISSING_SHIM = """\
this copy of hca-emu was built without libibverbs' headers, so it cannot run programs. To mend that:
  sudo apt-get install libibverbs-dev
  pip install --force-reinstall --no-cache-dir --no-deps {source}"""


def find_shim() -> str:
    path = os.path.join(os.path.dirname(_binding.__file__), SHIM)
    if not os.path.exists(path):
        raise OSError(_MISSING_SHIM.format(source=_installed_from()))
    return path


def _installed_from() -> str:
    import importlib.metadata
    import json
    import shlex

    origin = json.loads(importlib.metadata.distribution("hca-emu").read_text("direct_url.json") or "{}")
    prefix = f"{origin['vcs_info']['vcs']}+" if "vcs_info" in origin else ""
    editable = "--editable " if origin.get("dir_info", {}).get("editable") else ""
    return editable + shlex.quote(prefix + origin.get("url", "hca-emu"))
