/* Backtraces as text, for findings that name a file and a line. hca_emu/trace/backtraces.py parses them. */
#pragma once
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Names the file to which the exit monitor in each process appends its records. */
#define EXIT_MONITOR_VARIABLE "HCA_EMU_EXIT_MONITOR"

/* Call this first: the first backtrace loads a library, which takes much stack and is unsafe in a signal handler. */
__attribute__((visibility("hidden"))) void prepare_to_describe_stacks(void);

/*
 * A line for each frame outside this library that fits, innermost first: `0xOFFSET MODULE` for machine code, and then
 * `LINE FILE` for Python. Returns their length, which is less than `size`.
 */
__attribute__((visibility("hidden"))) size_t describe_stack(char *text, size_t size, bool in_signal_handler);

/* Likewise, but with no lines of Python, for a caller that may be inside malloc. */
__attribute__((visibility("hidden"))) size_t describe_machine_stack(char *text, size_t size);

/* A hash of the line of Python that is running. 0 outside Python. */
__attribute__((visibility("hidden"))) uint64_t python_line_key(void);
