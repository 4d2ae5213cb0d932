/* Corners in which a program must get what it would get from a card and its kernel. */
#include "rig.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <infiniband/umad.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

static void a_device_opens_again_after_closefrom(void)
{
    struct endpoint a = { 0 }, b = { 0 };
    CHECK(!ibv_close_device(open_host("node0")));
    closefrom(3);
    connect_pair(&a, &b);
    send_one(&a, &b);
}

static void keep_across_exec(int fd, const char *next_case)
{
    CHECK(dup2(fd, 100) == 100);
    CHECK(!execl("/proc/self/exe", "fidelity", next_case, NULL));
}

static void an_rdma_cm_channel_survives_exec(void)
{
    keep_across_exec(rdma_create_event_channel()->fd, "use_kept_channel");
}

static void use_kept_channel(void)
{
    struct rdma_event_channel channel = { 100 };
    struct sockaddr_in peer = { .sin_family = AF_INET, .sin_addr.s_addr = htonl(0x7f000a02) };
    struct rdma_cm_id *id;
    struct rdma_cm_event *event;
    CHECK(!rdma_create_id(&channel, &id, NULL, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, (void *)&peer, 2000));
    CHECK(!rdma_get_cm_event(&channel, &event) && event->event == RDMA_CM_EVENT_ADDR_RESOLVED);
}

static void a_umad_port_survives_exec(void)
{
    int fd = umad_open_port(NULL, 0);
    CHECK(umad_register(fd, 0x81, 1, 0, NULL) == 0);
    keep_across_exec(fd, "use_kept_port");
}

static void use_kept_port(void)
{
    struct stat status;
    CHECK(!fstat(100, &status) && S_ISCHR(status.st_mode) && umad_open_port(NULL, 0) >= 0);
    void *packet = calloc(1, umad_size() + 256);
    uint8_t *mad = umad_get_mad(packet);
    int length = 256;
    memcpy(mad, (uint8_t[]){ 1, 0x81, 1, 1, [15] = 1, [17] = 0x11 }, 18); /* a directed Get of our own NodeInfo */
    memset(mad + 32, 0xff, 4);
    umad_set_addr(packet, 0xffff, 0, 0, 0);
    CHECK(!umad_send(100, 0, packet, 256, 1000, 0) && umad_recv(100, packet, &length, 5000) == 0);
    CHECK(!umad_status(packet) && mad[3] == 0x81);
}

static const char *wanted;
static int found, wanted_type, action;

static int look(const char *path, const struct stat *status, int type)
{
    found += !strcmp(path, wanted) && type == wanted_type;
    return 0;
}

static int look_and_act(const char *path, const struct stat *status, int type, struct FTW *at)
{
    CHECK(path[at->base - 1] == '/' && !strchr(path + at->base, '/'));
    look(path, status, type);
    return at->level == 1 ? action : 0;
}

static int times_found(const char *root, int flags, const char *path, int type)
{
    wanted = path, wanted_type = type, found = 0;
    CHECK(!nftw(root, look_and_act, 8, flags));
    return found;
}

static int look_nearby(const char *path, const struct stat *status, int type, struct FTW *at)
{
    struct stat here;
    CHECK(!lstat(path + at->base, &here) && here.st_ino == status->st_ino);
    return ++found == 20 ? 7 : 0;
}

static void walks_see_the_emulated_files(void)
{
    const char *class = "/sys/class/infiniband/", *state = "/sys/class/infiniband/hca0/ports/1/state";
    CHECK(times_found(class, 0, state, FTW_F) == 1);
    CHECK(times_found(class, FTW_PHYS, state, FTW_F) == 0);
    CHECK(times_found("/sys/class", FTW_PHYS | FTW_MOUNT, "/sys/class/infiniband/hca0", FTW_SL) == 1);
    CHECK(times_found("/dev", FTW_PHYS | FTW_DEPTH, "/dev/infiniband", FTW_DP) == 1);
    REFUSED(nftw("/sys/class/infiniband/none", look_and_act, 8, 0), ENOENT);
    action = FTW_SKIP_SUBTREE;
    CHECK(times_found(class, FTW_ACTIONRETVAL, state, FTW_F) == 0);
    CHECK(times_found("/usr", FTW_ACTIONRETVAL, "/usr/bin", FTW_D) == 1);

    wanted = "/dev/infiniband/uverbs0", wanted_type = FTW_F, found = 0;
    CHECK(!ftw("/dev/infiniband", look, 8) && found == 1);
    CHECK(!chdir("/sys/class/infiniband") && nftw("hca0/ports", look_nearby, 8, FTW_CHDIR | FTW_PHYS) == 7);
    CHECK(!strcmp(get_current_dir_name(), "/sys/class/infiniband"));
}

static struct shared {
    char pages[2][1 << 16];
    _Atomic uint32_t rkey;
} *shared;

static void offer_a_protected_page(struct endpoint *end)
{
    struct ibv_mr *mr = ibv_reg_mr(end->pd, shared->pages, sizeof shared->pages, ALL_ACCESS | IBV_ACCESS_ON_DEMAND);
    CHECK(mr && !mprotect(shared->pages[1], sizeof shared->pages[1], PROT_READ));
    shared->rkey = mr->rkey;
    pause();
}

static void a_write_to_a_read_only_on_demand_page_fails(void)
{
    struct endpoint a = { 0 };
    int flags = MAP_ANONYMOUS, both = PROT_READ | PROT_WRITE;
    /* The kernel forces a write only into private pages. */
    shared = mmap(NULL, sizeof *shared, both, flags | MAP_SHARED, -1, 0);
    CHECK(mmap(shared, sizeof shared->pages, both, flags | MAP_PRIVATE | MAP_FIXED, -1, 0) == shared);
    pid_t peer = fork_peer(&a, offer_a_protected_page);
    while (!shared->rkey)
        sched_yield();
    a.peer.rkey = shared->rkey;
    a.peer.buffer = (uintptr_t)shared->pages[1] - 64;
    CHECK(!post(&a, IBV_WR_RDMA_WRITE, 64) && next_completion(a.cq).status == IBV_WC_SUCCESS);
    CHECK(!post(&a, IBV_WR_RDMA_READ, 128) && next_completion(a.cq).status == IBV_WC_SUCCESS);
    CHECK(!post(&a, IBV_WR_RDMA_WRITE, 128) && next_completion(a.cq).status == IBV_WC_REM_ACCESS_ERR);
    kill(peer, SIGKILL);
}

const struct test_case cases[] = {
    CASE(a_device_opens_again_after_closefrom),
    CASE(an_rdma_cm_channel_survives_exec),
    CASE(a_umad_port_survives_exec),
    CASE(walks_see_the_emulated_files),
    CASE(a_write_to_a_read_only_on_demand_page_fails),
    { "use_kept_channel", use_kept_channel },
    { "use_kept_port", use_kept_port },
    { 0 },
};
