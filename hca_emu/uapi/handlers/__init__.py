"""The answers to the shim's requests. Each translates to the verbs objects, which hold the limits and wording."""

from . import audits, contexts, files, memory, queries, queues

__all__ = ["audits", "contexts", "files", "memory", "queries", "queues"]
