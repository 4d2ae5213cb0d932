#include "load.h"

#include <dirent.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/ptrace.h>
#include <sys/stat.h>
#include <sys/syscall.h>

/* These grow to a high-water mark: a producer ring for each thread slot in use at once,
 * and a descriptor for each peer and channel. */
#define SPARE_KIB 2048
#define SPARE_DESCRIPTORS 6

static char filler(struct stamp stamp)
{
    return (char)(stamp.sequence * 7 + stamp.sender * 31 + stamp.length);
}

void stamp(char *message, uint32_t length, uint32_t sender, uint64_t sequence)
{
    struct stamp made = { sender, length, sequence };
    memset(message, filler(made), length);
    memcpy(message, &made, sizeof made);
}

struct stamp checked_stamp(const char *message, uint32_t length)
{
    struct stamp found;
    memcpy(&found, message, sizeof found);
    const char *rest = message + sizeof found;
    CHECK(found.length == length);
    CHECK(length == sizeof found || (*rest == filler(found) && !memcmp(rest, rest + 1, length - sizeof found - 1)));
    return found;
}

void make_datagram_qp(struct endpoint *end, struct ibv_srq *srq)
{
    struct ibv_qp_init_attr_ex recipe = qp_recipe(end, IBV_QPT_UD);
    recipe.srq = srq;
    CHECK(end->qp = ibv_create_qp_ex(end->context, &recipe));
    bring_up(end, end->peer);
}

int post_datagram(struct endpoint *end, struct ibv_ah *ah, uint32_t qp_num, uint32_t length)
{
    struct ibv_sge sge = { (uintptr_t)end->buffer, length, end->mr->lkey };
    struct ibv_send_wr wr = { .opcode = IBV_WR_SEND, .sg_list = &sge, .num_sge = 1, .wr.ud = { ah, qp_num, QKEY } };
    return ibv_post_send(end->qp, &wr, &(struct ibv_send_wr *){ 0 });
}

void await_last_wqe(struct ibv_qp *qp)
{
    static struct ibv_qp *early[16];
    for (;;) {
        struct ibv_qp **vacant = NULL;
        for (struct ibv_qp **seen = early; seen < early + 16; seen++) {
            if (*seen == qp) {
                *seen = NULL;
                return;
            }
            vacant = *seen ? vacant : seen;
        }
        struct ibv_async_event event;
        CHECK(!ibv_get_async_event(qp->context, &event) && event.event_type == IBV_EVENT_QP_LAST_WQE_REACHED);
        *vacant = event.element.qp;
        ibv_ack_async_event(&event);
    }
}

void use_every_kind_of_object(struct ibv_context *context)
{
    char buffer[8192] = "";
    struct endpoint end = { .context = context, .buffer = buffer, .pd = ibv_alloc_pd(context) };
    struct ibv_comp_channel *channel = ibv_create_comp_channel(context);
    CHECK(end.pd && channel && (end.cq = ibv_create_cq(context, 16, NULL, channel, 0)));
    CHECK(end.mr = ibv_reg_mr(end.pd, buffer, sizeof buffer, ALL_ACCESS));
    struct ibv_srq *srq = ibv_create_srq(end.pd, &(struct ibv_srq_init_attr){ .attr = { 16, 1, 0 } });
    struct ibv_ah *ah = ibv_create_ah(end.pd, &(struct ibv_ah_attr){ .dlid = lid_of(context), .port_num = 1 });
    CHECK(srq && ah && !ibv_req_notify_cq(end.cq, false));
    equip(&end, context);
    bring_up(&end, address_of(&end));
    send_one(&end, &end);
    CHECK(!ibv_destroy_qp(end.qp) && !ibv_destroy_ah(ah) && !ibv_destroy_srq(srq) && !ibv_dereg_mr(end.mr));
    CHECK(!ibv_destroy_cq(end.cq) && !ibv_destroy_comp_channel(channel) && !ibv_dealloc_pd(end.pd));
}

static void send_when_traced(struct endpoint *end)
{
    CHECK(!ptrace(PTRACE_TRACEME, 0, NULL, NULL) && !raise(SIGSTOP) && !post(end, IBV_WR_SEND, 8));
}

/* Runs it to its next entry to a system call or exit from one. */
static struct __ptrace_syscall_info step(pid_t pid)
{
    struct __ptrace_syscall_info info;
    CHECK(!ptrace(PTRACE_SYSCALL, pid, NULL, NULL) && WIFSTOPPED(status_of(pid)));
    CHECK(ptrace(PTRACE_GET_SYSCALL_INFO, pid, sizeof info, &info) > 0);
    return info;
}

pid_t fork_stopped_sender(struct endpoint *end, enum stop_point point)
{
    pid_t sender = fork_peer(end, send_when_traced);
    post_receive(end, 8);
    CHECK(!ibv_req_notify_cq(end->cq, false) && WIFSTOPPED(status_of(sender)));
    CHECK(!ptrace(PTRACE_SETOPTIONS, sender, NULL, PTRACE_O_TRACESYSGOOD | PTRACE_O_EXITKILL));
    struct __ptrace_syscall_info info;
    do
        info = step(sender);
    while (info.op != PTRACE_SYSCALL_INFO_ENTRY || info.entry.nr != SYS_write);
    if (point == AFTER_SIGNAL)
        step(sender);
    return sender;
}

void resume_sender(pid_t sender)
{
    CHECK(!ptrace(PTRACE_DETACH, sender, NULL, NULL) && status_of(sender) == 0);
}

static long heap_kib(pid_t pid)
{
    char line[256];
    long kib = -1;
    snprintf(line, sizeof line, "/proc/%d/status", pid);
    FILE *status = fopen(line, "r");
    CHECK(status);
    while (fgets(line, sizeof line, status))
        sscanf(line, "RssAnon: %ld", &kib);
    fclose(status);
    CHECK(kib >= 0);
    return kib;
}

static long count_descriptors(pid_t pid, long *arena_kib)
{
    char path[64];
    long count = 0;
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    DIR *directory = opendir(path);
    CHECK(directory);
    for (struct dirent *entry; (entry = readdir(directory)); count++) {
        char target[64] = "";
        struct stat status;
        if (readlinkat(dirfd(directory), entry->d_name, target, sizeof target - 1) > 0 &&
            strstr(target, "memfd:hca-emu ") && !fstatat(dirfd(directory), entry->d_name, &status, 0))
            *arena_kib = status.st_blocks / 2;
    }
    closedir(directory);
    return count;
}

struct footprint footprint(void)
{
    struct footprint now = { .heap_kib = { heap_kib(getpid()), heap_kib(getppid()) } };
    now.descriptors[0] = count_descriptors(getpid(), &now.arena_kib);
    now.descriptors[1] = count_descriptors(getppid(), &now.arena_kib);
    CHECK(now.arena_kib);
    return now;
}

void check_flat(struct footprint before)
{
    struct footprint after = footprint();
    bool holds_freed_memory = strstr(getenv("LD_PRELOAD"), "libasan");
    printf("arena: %ld to %ld KiB\n", before.arena_kib, after.arena_kib);
    for (int i = 0; i < 2; i++)
        printf("%s: %ld to %ld KiB, %ld to %ld descriptors\n", i ? "supervisor" : "program", before.heap_kib[i],
               after.heap_kib[i], before.descriptors[i], after.descriptors[i]);
    fflush(stdout);
    CHECK(after.arena_kib <= before.arena_kib + SPARE_KIB);
    for (int i = 0; i < 2; i++) {
        CHECK(after.descriptors[i] <= before.descriptors[i] + SPARE_DESCRIPTORS);
        CHECK(holds_freed_memory || after.heap_kib[i] <= before.heap_kib[i] + SPARE_KIB);
    }
}
