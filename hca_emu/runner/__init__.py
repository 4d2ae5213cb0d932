"""Runs unmodified programs on a fabric that a supervisor shares with them."""

SOCKET_VARIABLE = "HCA_EMU_SOCKET"
HOST_VARIABLE = "HCA_EMU_HOST"
