/* What librdmacm and libibumad borrow from libibverbs to read the kernel's structs and files. */
#include <infiniband/sa.h>
#include <rdma/ib_user_sa.h>
#include <rdma/ib_user_verbs.h>
#include <stdio.h>

#include "shim.h"

#define COPY(member) to->member = from->member

void ibv_copy_ah_attr_from_kern(struct ibv_ah_attr *to, struct ib_uverbs_ah_attr *from)
{
    memcpy(to->grh.dgid.raw, from->grh.dgid, sizeof to->grh.dgid);
    COPY(grh.flow_label), COPY(grh.sgid_index), COPY(grh.hop_limit), COPY(grh.traffic_class);
    COPY(dlid), COPY(sl), COPY(src_path_bits), COPY(static_rate), COPY(is_global), COPY(port_num);
}

void ibv_copy_qp_attr_from_kern(struct ibv_qp_attr *to, struct ib_uverbs_qp_attr *from)
{
    /* qp_state is left alone: it is the caller's question, not part of the answer. */
    COPY(cur_qp_state), COPY(path_mtu), COPY(path_mig_state), COPY(qkey), COPY(rq_psn), COPY(sq_psn);
    COPY(dest_qp_num), COPY(qp_access_flags), COPY(pkey_index), COPY(alt_pkey_index), COPY(en_sqd_async_notify);
    COPY(sq_draining), COPY(max_rd_atomic), COPY(max_dest_rd_atomic), COPY(min_rnr_timer), COPY(port_num);
    COPY(timeout), COPY(retry_cnt), COPY(rnr_retry), COPY(alt_port_num), COPY(alt_timeout);
    to->cap = (struct ibv_qp_cap){ from->max_send_wr, from->max_recv_wr, from->max_send_sge, from->max_recv_sge,
                                   from->max_inline_data };
    ibv_copy_ah_attr_from_kern(&to->ah_attr, &from->ah_attr);
    ibv_copy_ah_attr_from_kern(&to->alt_ah_attr, &from->alt_ah_attr);
}

#define COPY_PATH_RECORD()                                                                                             \
    memcpy(&to->dgid, &from->dgid, sizeof to->dgid), memcpy(&to->sgid, &from->sgid, sizeof to->sgid), COPY(dlid),      \
        COPY(slid), COPY(raw_traffic), COPY(flow_label), COPY(hop_limit), COPY(traffic_class), COPY(reversible),       \
        COPY(numb_path), COPY(pkey), COPY(sl), COPY(mtu_selector), COPY(mtu), COPY(rate_selector), COPY(rate),         \
        COPY(packet_life_time_selector), COPY(packet_life_time), COPY(preference)

void ibv_copy_path_rec_from_kern(struct ibv_sa_path_rec *to, struct ib_user_path_rec *from)
{
    COPY_PATH_RECORD();
}

void ibv_copy_path_rec_to_kern(struct ib_user_path_rec *to, struct ibv_sa_path_rec *from)
{
    COPY_PATH_RECORD();
}

const char *ibv_get_sysfs_path(void)
{
    return "/sys";
}

/* Gives the text without its final newline. -1 if it cannot be read or does not fit. */
int ibv_read_sysfs_file(const char *directory, const char *file, char *text, size_t size)
{
    char *path;
    if (asprintf(&path, "%s/%s", directory, file) < 0)
        return -1;
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    free(path);
    if (fd < 0)
        return -1;
    ssize_t length = read(fd, text, size);
    close(fd);
    if (length <= 0)
        return length;
    length -= text[length - 1] == '\n';
    if ((size_t)length == size)
        return -1;
    text[length] = '\0';
    return length;
}
