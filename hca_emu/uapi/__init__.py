"""The kernel's side of the shim: its requests and their handlers, sysfs, and the device files."""
