/*
 * Verbs that the device does not have. Left undefined, they would reach the real libibverbs with our objects.
 * None reads its arguments, so this file does without verbs.h and its prototypes.
 */
#include <errno.h>
#include <stddef.h>

#define REFUSED(name, type, result)                                                                                    \
    type name(void)                                                                                                    \
    {                                                                                                                  \
        errno = EOPNOTSUPP;                                                                                            \
        return result;                                                                                                 \
    }
#define GIVES_NULL(name) REFUSED(name, void *, NULL)
#define GIVES_ERRNO(name) REFUSED(name, int, EOPNOTSUPP)
#define GIVES_NO_FD(name) REFUSED(name, int, -1)
#define GIVES_NOTHING(name) REFUSED(name, void, )

GIVES_NULL(ibv_import_device)
GIVES_NULL(ibv_import_pd)
GIVES_NULL(ibv_import_mr)
GIVES_NULL(ibv_import_dm)
GIVES_NOTHING(ibv_unimport_pd)
GIVES_NOTHING(ibv_unimport_mr)
GIVES_NOTHING(ibv_unimport_dm)

GIVES_NULL(ibv_reg_dmabuf_mr)
GIVES_NO_FD(ibv_dm_export_dmabuf_fd)
GIVES_NO_FD(ibv_export_buf_dmabuf_fd)
GIVES_NULL(ibv_alloc_dmah)
GIVES_ERRNO(ibv_dealloc_dmah)

GIVES_ERRNO(ibv_query_ece)
GIVES_ERRNO(ibv_set_ece)
GIVES_ERRNO(ibv_resolve_eth_l2_from_gid)

GIVES_ERRNO(_ibv_query_comp_cntr_caps)
GIVES_NULL(ibv_create_comp_cntr)
GIVES_ERRNO(ibv_destroy_comp_cntr)
GIVES_ERRNO(ibv_qp_attach_comp_cntr)
GIVES_ERRNO(ibv_set_comp_cntr)
GIVES_ERRNO(ibv_set_err_comp_cntr)
GIVES_ERRNO(ibv_inc_comp_cntr)
GIVES_ERRNO(ibv_inc_err_comp_cntr)
GIVES_ERRNO(ibv_read_comp_cntr)
GIVES_ERRNO(ibv_read_err_comp_cntr)
