"""Code written on libibverbs or pyverbs, inside this process and in virtual time.

The shim and the request handlers are those of a live run. Here a request is a call, and a wait parks a task.
"""

from .loading import load_shim, spawn

__all__ = ["load_shim", "spawn"]
