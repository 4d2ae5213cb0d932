/*
 * Every request that a program makes of the supervisor, and its reply. This is to hca-emu what the uverbs ABI is to
 * Linux. The shim sends these with REQUEST() of message.h, and hca_emu/uapi/schema.py reads them through cffi.
 *
 * To add one, declare it below, and write a handler of the same name whose parameters are its fields.
 *
 * A request is a byte that is 1 if it is being resumed, its name and a NUL, its fields with no padding, a host's name
 * and a NUL, a body and a NUL, and last the caller's stack. All that follows the fields may be left out.
 *
 * A reply begins with an int64_t. 0 is followed by its fields, and a negative errno by the reason. A positive number
 * tells the thread to sleep for so many nanoseconds, and then to resume the request by sending it again.
 */
#pragma once
#include "verbs.h"

#define HCA_MAX_MESSAGE_BYTES 4096
#define HCA_MAX_MESSAGE_FDS 2
#define HCA_MAX_TREE_PATH 512
#define HCA_DEVICE_FILE_TAG 0x4843 /* marks the socket of a device file: see the shim's device_file.c */

enum hca_request_flag {
    HCA_WITH_FD = 1,         /* it has the field `fd`: a descriptor to pass, or -1 */
    HCA_WITH_HOST = 2,       /* it has the string `host` */
    HCA_WITH_BODY = 4,       /* it has the string `body` */
    HCA_WITH_STACK = 8,      /* findings may point at it, so it carries its caller's stack even when not traced */
    HCA_OWN_CONNECTION = 16, /* it has a socket to itself, so it takes no lock. With no supervisor, it gives ENOENT */
    HCA_PRINT_ENODEV = 32,   /* the shim prints why, since no errno could tell the user that HCA_EMU_HOST is wrong */
};

/* HCA_COUNT counts its arguments after the first, and HCA_MEMBERS makes each a member. Either takes up to 13. */
#define HCA_COUNT(...) HCA_COUNT_(__VA_ARGS__, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0)
#define HCA_COUNT_(first, a, b, c, d, e, f, g, h, i, j, k, l, m, count, ...) count
#define HCA_MEMBERS(...) HCA_MEMBERS_(__VA_ARGS__, , , , , , , , , , , , , )
/* clang-format off */
#define HCA_MEMBERS_(a, b, c, d, e, f, g, h, i, j, k, l, m, ...) a; b; c; d; e; f; g; h; i; j; k; l; m;
/* clang-format on */

/* Each declares a struct hca_NAME_* of what is in the message, and the sender's NAME_*, which has what goes with it. */
#define HCA_REPLY(name, ...)                                                                                           \
    struct __attribute__((packed)) hca_##name##_reply {                                                                \
        HCA_MEMBERS(__VA_ARGS__)                                                                                       \
    };                                                                                                                 \
    struct __attribute__((packed)) name##_reply {                                                                      \
        int fds[HCA_MAX_MESSAGE_FDS];                                                                                  \
        HCA_MEMBERS(__VA_ARGS__)                                                                                       \
    }
#define HCA_REQUEST(name, reply, flags, ...)                                                                           \
    struct __attribute__((packed)) hca_##name##_request {                                                              \
        HCA_MEMBERS(__VA_ARGS__)                                                                                       \
    };                                                                                                                 \
    struct __attribute__((packed)) name##_request {                                                                    \
        int fd;                                                                                                        \
        const char *host, *body;                                                                                       \
        HCA_MEMBERS(__VA_ARGS__)                                                                                       \
    };                                                                                                                 \
    typedef struct hca_##reply##_reply hca_reply_to_##name;                                                            \
    typedef struct reply##_reply reply_to_##name;                                                                      \
    enum { hca_##name##_flags = flags, hca_##name##_fields = HCA_COUNT(, ##__VA_ARGS__) }

/* One of the process's objects, or 0 for none. cffi tells an id from a uint64_t by this spelling. */
typedef unsigned long long hca_id;

HCA_REPLY(empty);
HCA_REPLY(object, hca_id id, hca_ref ref);

/* ---- Processes, devices and events ---- */

/*
 * `fd` is /proc/self/mem. The reply's `fds` are the arena's descriptor, and the eventfd that wakes the supervisor.
 * An object whose id is below `first_id` was inherited through a fork.
 */
HCA_REPLY(joined, uint32_t space, uint64_t first_id, bool is_traced);
HCA_REQUEST(join, joined, HCA_WITH_FD, uint64_t guard);
HCA_REQUEST(fetch_fd, empty, 0, uint32_t kind, uint32_t number);

HCA_REPLY(device, uint64_t guid, char name[64]); /* zero past the host's last device */
HCA_REQUEST(describe_device, device, HCA_WITH_HOST | HCA_PRINT_ENODEV, int32_t index);
HCA_REQUEST(device_inspected, empty, 0); /* the program read a GUID, which counts as use for no-device-opened */
HCA_REPLY(context, hca_id id, hca_ref ref, uint32_t num_comp_vectors); /* fds[0] is async_fd */
HCA_REQUEST(open_device, context, 0, uint64_t guid);
HCA_REQUEST(close_device, empty, 0, hca_id context);
HCA_REPLY(destroyed, uint32_t events_reported);
HCA_REQUEST(destroy, destroyed, HCA_WITH_STACK, hca_id target, bool even_if_removed);

/* `element` is as in ibv_async_event: a port's number, or the `user_handle` that a queue was created with. */
HCA_REPLY(event, bool found, uint32_t event_type, uint64_t element);
HCA_REQUEST(get_async_event, event, 0, hca_id context);
HCA_REQUEST(ack_async_event, empty, 0, uint64_t number);
HCA_REQUEST(awaiting_acks, empty, HCA_WITH_STACK, uint32_t count); /* a destroy waits for these events to be acked */
HCA_REQUEST(data_call, empty, 0, uint32_t kind, hca_id target);

/* From `hca-emu ctl`. The body is JSON, and so is the file in the reply's fds[0]. */
HCA_REQUEST(control, empty, HCA_WITH_BODY);

/* ---- Queries ---- */

/* Laid out as struct ibv_device_attr is. */
struct hca_device_attr {
    char fw_ver[64];
    uint64_t node_guid, sys_image_guid, max_mr_size, page_size_cap;
    uint32_t vendor_id, vendor_part_id, hw_ver, max_qp, max_qp_wr, device_cap_flags, max_sge, max_sge_rd, max_cq,
        max_cqe, max_mr, max_pd, max_qp_rd_atom, max_ee_rd_atom, max_res_rd_atom, max_qp_init_rd_atom,
        max_ee_init_rd_atom, atomic_cap, max_ee, max_rdd, max_mw, max_raw_ipv6_qp, max_raw_ethy_qp, max_mcast_grp,
        max_mcast_qp_attach, max_total_mcast_qp_attach, max_ah, max_fmr, max_map_per_fmr, max_srq, max_srq_wr,
        max_srq_sge;
    uint16_t max_pkeys;
    uint8_t local_ca_ack_delay, phys_port_cnt;
};

/* Laid out as the newest struct ibv_port_attr is. */
struct hca_port_attr {
    uint32_t state, max_mtu, active_mtu, gid_tbl_len, port_cap_flags, max_msg_sz, bad_pkey_cntr, qkey_viol_cntr;
    uint16_t pkey_tbl_len, lid, sm_lid;
    uint8_t lmc, max_vl_num, sm_sl, subnet_timeout, init_type_reply, active_width, active_speed, phys_state, link_layer,
        flags;
    uint16_t port_cap_flags2;
    uint32_t active_speed_ex;
};

HCA_REPLY(device_attr, struct hca_device_attr attr, uint64_t general_caps, uint32_t rc_odp_caps, uint32_t uc_odp_caps,
          uint32_t ud_odp_caps, uint32_t xrc_odp_caps, uint64_t completion_timestamp_mask, uint64_t hca_core_clock,
          uint64_t max_dm_size);
HCA_REQUEST(query_device, device_attr, 0, hca_id context);
HCA_REPLY(port_attr, struct hca_port_attr attr, uint64_t rate_mbps);
HCA_REQUEST(query_port, port_attr, HCA_WITH_STACK, hca_id context, uint32_t port_num);
HCA_REPLY(gid, uint8_t gid[16], uint32_t gid_type, uint32_t ndev_ifindex);
HCA_REQUEST(query_gid, gid, 0, hca_id context, uint32_t port_num, uint32_t index);
HCA_REPLY(pkey, uint16_t pkey);
HCA_REQUEST(query_pkey, pkey, 0, hca_id context, uint32_t port_num, int32_t index);

/* ---- Domains and memory ---- */

HCA_REQUEST(alloc_pd, object, 0, hca_id context);
HCA_REQUEST(alloc_td, object, 0, hca_id context);
HCA_REQUEST(alloc_parent_domain, object, 0, hca_id context, hca_id pd, hca_id td);
HCA_REQUEST(open_xrcd, object, HCA_WITH_FD, hca_id context, int32_t oflags);
HCA_REQUEST(alloc_dm, object, 0, hca_id context, uint64_t length);

/* Why Linux could not pin the page at `bad_address`. The program finds that out, and the supervisor refuses. */
enum hca_pin_error {
    HCA_PIN_OK,
    HCA_PIN_NOT_MAPPED,
    HCA_PIN_NOT_READABLE,
    HCA_PIN_NOT_WRITABLE,
    HCA_PIN_PAST_END_OF_FILE,
    HCA_PIN_DEVICE_MAPPING,
    HCA_PIN_OUT_OF_MEMORY
};

HCA_REPLY(keys, hca_id id, hca_ref ref, uint32_t lkey, uint32_t rkey);
HCA_REQUEST(reg_mr, keys, 0, hca_id pd, uint64_t address, uint64_t length, uint64_t iova, uint32_t access,
            enum hca_pin_error pin_error, uint64_t bad_address);
HCA_REQUEST(rereg_mr, keys, 0, hca_id mr, hca_id pd, bool moves, uint64_t address, uint64_t length, bool changes_access,
            uint32_t access, enum hca_pin_error pin_error, uint64_t bad_address);
HCA_REQUEST(reg_dm_mr, keys, 0, hca_id pd, hca_id dm, uint64_t offset, uint64_t length, uint32_t access);
HCA_REQUEST(alloc_mw, keys, 0, hca_id pd, int32_t mw_type);
HCA_REPLY(address, uint64_t address);
HCA_REQUEST(advise_mr, address, 0, hca_id pd, uint32_t advice, uint64_t iova, uint32_t length, uint32_t lkey);

/* ---- Queues and address handles ---- */

HCA_REPLY(channel, hca_id id, hca_ref ref, int32_t fd); /* the supervisor's copy, for code in its own process */
HCA_REQUEST(create_comp_channel, channel, HCA_WITH_FD, hca_id context);
HCA_REPLY(cq, hca_id id, hca_ref ref, uint32_t cqe);
HCA_REQUEST(create_cq, cq, HCA_WITH_STACK, hca_id context, uint64_t user_handle, int32_t cqe, hca_id channel,
            int32_t comp_vector, uint64_t wc_flags, uint32_t flags, hca_id parent);
HCA_REPLY(resized, uint32_t cqe);
HCA_REQUEST(resize_cq, resized, 0, hca_id cq, int32_t cqe);

HCA_REPLY(srq, hca_id id, hca_ref ref, uint32_t number, uint32_t max_wr, uint32_t max_sge);
HCA_REQUEST(create_srq, srq, HCA_WITH_STACK, hca_id pd, uint64_t user_handle, uint32_t max_wr, uint32_t max_sge,
            uint32_t srq_type, hca_id xrcd, hca_id cq);
HCA_REQUEST(modify_srq, empty, 0, hca_id srq, bool resizes, bool arms, uint32_t srq_limit);
HCA_REPLY(srq_attr, uint32_t max_wr, uint32_t max_sge, uint32_t srq_limit);
HCA_REQUEST(query_srq, srq_attr, 0, hca_id srq);

/* `posts_to_note` is how many sends are to record their call site. If negative, all do, and receives too. */
HCA_REPLY(qp, hca_id id, hca_ref ref, uint32_t qp_num, int64_t posts_to_note, struct hca_qp_cap cap);
HCA_REQUEST(create_qp, qp, HCA_WITH_STACK, hca_id context, uint64_t user_handle, uint32_t qp_type, hca_id pd,
            hca_id xrcd, hca_id send_cq, hca_id recv_cq, hca_id srq, struct hca_qp_cap cap, bool sq_sig_all,
            uint32_t create_flags, uint64_t send_ops_flags);
HCA_REQUEST(open_qp, qp, 0, hca_id xrcd, uint64_t user_handle, uint32_t qp_num);
HCA_REQUEST(modify_qp, empty, HCA_WITH_STACK, hca_id qp, uint32_t mask, struct hca_qp_attr attr);
HCA_REPLY(qp_attr, struct hca_qp_attr attr);
HCA_REQUEST(query_qp, qp_attr, 0, hca_id qp);

/* C cannot initialise an array from another, but it can a struct. */
struct hca_raw_gid {
    uint8_t raw[16];
};

struct hca_raw_grh {
    uint8_t raw[40];
};

HCA_REQUEST(attach_mcast, empty, 0, hca_id qp, struct hca_raw_gid gid, uint16_t lid);
HCA_REQUEST(detach_mcast, empty, 0, hca_id qp, struct hca_raw_gid gid, uint16_t lid);
HCA_REPLY(ah, hca_id id, hca_ref ref, uint16_t dlid, uint8_t hop_limit, uint8_t network); /* as RoCE resolved them */
HCA_REQUEST(create_ah, ah, HCA_WITH_STACK, hca_id pd, struct hca_av av);
HCA_REPLY(av, struct hca_av av);
HCA_REQUEST(av_from_grh, av, 0, hca_id context, uint32_t port_num, struct hca_raw_grh grh); /* to its sender */

/* ---- sysfs and device files. A body is a path, and `fd` is the program's end of an open file. ---- */

enum hca_path_kind { HCA_PATH_ELSEWHERE, HCA_PATH_DIRECTORY, HCA_PATH_ATTRIBUTE, HCA_PATH_DEVICE, HCA_PATH_LINK };

/* If fds[0] is set, it is the arena, and the directory may be cached until the route generation changes. */
HCA_REPLY(path, enum hca_path_kind kind, uint32_t rdev, uint64_t route_generation, char path[HCA_MAX_TREE_PATH]);
HCA_REQUEST(look_up, path, HCA_WITH_HOST | HCA_WITH_BODY | HCA_OWN_CONNECTION, bool follow, bool opening);
/* A port's IP address, for getifaddrs. It is 0 past the host's last port. */
HCA_REQUEST(port_address, address, HCA_WITH_HOST | HCA_OWN_CONNECTION, uint32_t index);

/* SYNC only updates whether the descriptor polls as readable. */
enum hca_file_op {
    HCA_FILE_READ,
    HCA_FILE_WRITE,
    HCA_FILE_IOCTL,
    HCA_FILE_FLUSH,
    HCA_FILE_FINISH_OPENING,
    HCA_FILE_SYNC
};

HCA_REPLY(opened, bool must_wait);
HCA_REQUEST(open_file, opened, HCA_WITH_HOST | HCA_WITH_BODY, int32_t flags);

/* Unless `other_fd` is negative, the call also changed that descriptor's file, and the shim must send SYNC for it. */
HCA_REPLY(file, bool must_wait, int64_t result, int64_t other_fd);
HCA_REQUEST(use_file, file, HCA_WITH_FD, enum hca_file_op operation, uint64_t address, uint64_t size);

/* The umad fast path. fds[0] is the far end of the file's socket, into which the program writes responses itself. */
HCA_REPLY(gate, hca_ref gate);
HCA_REQUEST(open_mad_gate, gate, HCA_WITH_FD);

/* The fast path could not finish: the supervisor is to queue this response, or to time and retry this request. */
HCA_REQUEST(finish_mad, empty, HCA_WITH_FD, uint64_t address, bool is_answer, int64_t sent_ns);

/* ---- In place of blocking, for code in the supervisor's own process ---- */

HCA_REQUEST(yield_task, empty, HCA_WITH_BODY); /* Let other tasks run. The body says what this one waits for. */
HCA_REPLY(cq_event, hca_id cq);
HCA_REQUEST(await_cq_event, cq_event, 0, hca_id channel, bool blocking);
HCA_REPLY(queued, bool queued);
HCA_REQUEST(await_async_event, queued, 0, hca_id context, bool blocking);
HCA_REQUEST(use_rdma_cm, empty, 0);
