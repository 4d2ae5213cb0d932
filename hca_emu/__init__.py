"""A software InfiniBand and RoCE HCA. Start from Fabric."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._api import *  # noqa: F403
else:

    def __getattr__(name):
        """The API is imported when it is first named, so that a command loads only what it uses."""
        api = importlib.import_module("._api", __name__)
        if name not in globals():  # a subpackage is there by now
            globals()[name] = getattr(api, name)
        return globals()[name]

    def __dir__():
        return [*__getattr__("__all__"), *(name for name in globals() if name.startswith("__"))]
