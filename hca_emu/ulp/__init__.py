"""Kernel-style upper-layer protocols, written on the public API alone."""
