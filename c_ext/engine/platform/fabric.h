/*
 * The root of a fabric's state. All of that state lies in one mapping, the arena, which begins with struct fabric.
 * Objects refer to each other by hca_ref, which counts 64-byte lines from the arena's start, so each process may map
 * it at any address.
 */
#pragma once
#include "base.h"

#define ARENA_BYTES ((uint64_t)HCA_ARENA_GIB << 30)
#define SIZE_CLASSES 29
#define MAX_QPS (1u << 21)
#define MAX_INFLIGHT_PACKETS (1u << 21)
#define CALLSITE_BUCKETS 256
#define ARRIVAL_COUNTS 1024

/* A queue with many producers and one consumer; see mpsc_queue.h. */
struct mpsc_queue {
    _Atomic hca_ref rings;
    OWN_LINE _Atomic uint64_t last_seq;
};

struct fabric {
    bool impaired;          /* packets are lost, duplicated or delayed at random */
    uint32_t split_reasons; /* enum split_reason: while this is not 0, packets are sent one by one */
    bool data_calls_intercepted[HCA_DATA_CALLS];
    bool is_traced;
    bool audits_everything;
    _Atomic hca_ref rules;       /* the injected packet faults; see rules.c */
    bool timing_depends_on_path; /* links differ in rate or have latencies */
    uint32_t rate_mbps;          /* of every link, if not */
    uint32_t ports;              /* how many there are */
    int64_t latency_ns;
    struct hca_impairment impairment;
    hca_ref thread_slots; /* an array of struct thread_slot */
    hca_ref trace;
    hca_ref spaces;           /* a shared fabric's; see process.h */
    hca_ref supervisor_mutex; /* a shared fabric's. It is held for as long as the supervisor lives */
    bool process_vm_kills;    /* a seccomp filter kills callers of process_vm_readv */
    bool virtual_time;
    _Atomic uint32_t last_thread_slot; /* the highest that has ever been taken */
    _Atomic uint64_t epoch;            /* counts retired blocks; see arena.h */
    _Atomic uint64_t route_generation; /* see hca_invalidate_routes() */

    OWN_LINE _Atomic uint64_t random;
    _Atomic uint32_t serials; /* see new_serial() */
    _Atomic uint32_t inflight_packets;
    _Atomic uint64_t top; /* the first line of the arena that has never been allocated */
    _Atomic uint64_t free_blocks[SIZE_CLASSES];

    _Atomic uint32_t callsite_count;
    _Atomic hca_ref callsites[CALLSITE_BUCKETS];

    OWN_LINE _Atomic uint32_t arrivals[ARRIVAL_COUNTS]; /* by space; see audit_sends.c */

    struct mpsc_queue reports; /* to the supervisor */
    struct mpsc_queue alarms;  /* timers that programs ask the supervisor to set */

    /* Only the supervisor writes these. */
    OWN_LINE int64_t now_ns; /* the virtual clock */
    hca_ref timers;          /* a heap; see timer.c */
    uint32_t timer_count;
    uint64_t timers_set;                    /* so far, which orders equal deadlines */
    uint32_t qps;                           /* how many there are */
    hca_ref oldest_retired, newest_retired; /* a list of blocks that wait to be freed; see arena.c */
    uint32_t retired_count;
    uint32_t retired_after_scan; /* how many of them the last scan could not free */
};
