/* Macros that the whole engine uses. */
#pragma once
#include <assert.h>
#include <errno.h>
#include <hca/faults.h>
#include <stdatomic.h>
#include <stddef.h>
#include <string.h>

#define LINE 64 /* bytes in a cache line, and the unit of an hca_ref */
#define OWN_LINE _Alignas(LINE)

#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define likely(x) __builtin_expect(!!(x), 1)
#define unlikely(x) __builtin_expect(!!(x), 0)
#define NOINLINE __attribute__((noinline))
#ifdef __SANITIZE_ADDRESS__
#define FLATTEN /* which would take minutes to compile */
#else
#define FLATTEN __attribute__((flatten))
#endif
#define COLD __attribute__((cold, noinline))

#define load(p) atomic_load_explicit(p, memory_order_acquire)
#define store(p, value) atomic_store_explicit(p, value, memory_order_release)
#define fence() atomic_thread_fence(memory_order_seq_cst)

#define IGNORED_CAUSE (&(struct hca_cause){ 0 }) /* a `why` that nobody reads */

/* Why something failed, as cause.h lists it. The values after the code fill a, b, c and d. */
#define CAUSE(node_id, qp_number, code_, ...)                                                                          \
    ((struct hca_cause){ .code = HCA_WHY_##code_, .node = (node_id), .qpn = (qp_number), __VA_ARGS__ })
