/* The process stays the program's: its memory locks, descriptors, signals, threads and stacks. */
#include <dirent.h>
#include <fcntl.h>
#include <ifaddrs.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>

#include "rig.h"

#define LONG_COPY (1 << 20)
#define SMALL_STACK (16 << 10)

static struct endpoint a, b;

static void write_to_peer(struct endpoint *end, uint32_t length)
{
    CHECK(!post(end, IBV_WR_RDMA_WRITE, length));
    CHECK(next_completion(end->cq).status == IBV_WC_SUCCESS);
}

static void idle(struct endpoint *end)
{
    (void)end;
    pause();
}

static long locked_kib(void)
{
    long kib = -1;
    char line[256];
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status))
        sscanf(line, "VmLck: %ld", &kib);
    fclose(status);
    return kib;
}

static void limit_locked_memory(rlim_t bytes)
{
    CHECK(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){ bytes, bytes }));
}

static void open_with_a_channel(void)
{
    a.context = open_host("node0");
    struct ibv_comp_channel *channel = ibv_create_comp_channel(a.context);
    CHECK(channel && (a.cq = ibv_create_cq(a.context, 1, NULL, channel, 0)));
    CHECK(!ibv_poll_cq(a.cq, 1, &(struct ibv_wc){ 0 }));
}

static void mlockall_before_opening_locks_only_the_program(void)
{
    limit_locked_memory(8 << 20);
    CHECK(!mlockall(MCL_CURRENT | MCL_FUTURE));
    open_with_a_channel();
    CHECK(locked_kib() > 1 << 10 && locked_kib() < 8 << 10);
}

static void mlockall_after_opening_locks_only_the_program(void)
{
    limit_locked_memory(8 << 20);
    open_with_a_channel();
    unsigned char resident;
    void *page = mmap(NULL, 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(!mlockall(MCL_CURRENT) && !mincore(page, 1, &resident) && resident & 1);
    CHECK(locked_kib() > 1 << 10 && locked_kib() < 8 << 10);
    CHECK(!munlockall() && !locked_kib());
    REFUSED(mlockall(MCL_CURRENT | 64), EINVAL);
    limit_locked_memory(64 << 10);
    if (geteuid())
        REFUSED(mlockall(MCL_CURRENT), ENOMEM);
}

/* With no descriptor to spare, /proc is as far out of reach as in a chroot. */
static void mlockall_needs_no_proc_in_a_program_without_verbs(void)
{
    CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 0, 0 }));
    bool is_allowed = !syscall(SYS_mlockall, MCL_CURRENT | MCL_ONFAULT);
    CHECK(!mlockall(MCL_CURRENT | MCL_ONFAULT) == is_allowed && (is_allowed || errno != EMFILE));
}

static void closed_standard_descriptors_stay_closed(void)
{
    int errors = dup(STDERR_FILENO), taken = 0;
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        close(fd);
    open_with_a_channel();
    CHECK(!ibv_req_notify_cq(a.cq, false) && rdma_create_event_channel());
    connect_pair(&a, &b);
    write_to_peer(&a, 8);
    for (int fd = 0; fd <= STDERR_FILENO; fd++)
        taken += fcntl(fd, F_GETFD) >= 0;
    dup2(errors, STDERR_FILENO);
    CHECK(!taken);
}

static void closing_every_unknown_descriptor_does_no_harm(void)
{
    pid_t peer = fork_peer(&a, idle);
    write_to_peer(&a, 8);
    int first = 1 + (a.context->cmd_fd > a.context->async_fd ? a.context->cmd_fd : a.context->async_fd);
    for (int fd = first; fd < 2048; fd++)
        close(fd);
    CHECK(dup2(STDERR_FILENO, 1000) == 1000 && !close_range(first, ~0u, 0) && fcntl(1000, F_GETFD) < 0);
    CHECK(dup2(STDERR_FILENO, first) == first);
    closefrom(first);
    CHECK(fcntl(first, F_GETFD) < 0);
    for (int fd = first; fd <= 255; fd++)
        CHECK(dup2(STDERR_FILENO, fd) == fd);
    write_to_peer(&a, 8);
    CHECK(!ibv_destroy_qp(a.qp));
    kill(peer, SIGKILL);
}

static void query(void)
{
    lid_of(a.context);
}

static void modify(void)
{
    move_to(a.qp, IBV_QPS_RESET);
}

static void write_and_poll(void)
{
    write_to_peer(&a, LONG_COPY);
}

static void send_and_receive(void)
{
    send_one(&a, &b);
    next_completion(b.cq);
}

static void (*const verbs[])(void) = { query, modify, write_and_poll, send_and_receive };

static void clean_up(void)
{
    CHECK(!ibv_destroy_qp(a.qp) && !ibv_destroy_qp(b.qp) && !ibv_dereg_mr(a.mr) && !ibv_dereg_mr(b.mr));
    CHECK(!ibv_destroy_cq(a.cq) && !ibv_destroy_cq(b.cq) && !ibv_close_device(a.context));
}

static void leave(int number)
{
    exit(number != SIGUSR1);
}

static void exit_during(void (*verb)(void), __typeof__(signal) *install, long nanoseconds)
{
    connect_pair(&a, &b);
    atexit(clean_up);
    install(SIGUSR1, leave);
    for (signal_after(SIGUSR1, nanoseconds);;)
        verb();
}

static void exit_during_a_query(void)
{
    exit_during(query, signal, 50000000);
}

static void a_handler_may_exit_and_clean_up_during_any_verb(void)
{
    for (int trial = 0; trial < 16; trial++) {
        pid_t child = fork();
        if (!child)
            exit_during(verbs[trial % 4], trial & 4 ? signal : sysv_signal, 2000000 + 37000 * trial);
        CHECK(status_of(child) == 0);
    }
}

static volatile sig_atomic_t signals_seen;

static void count_in_order(int number, siginfo_t *info, void *context)
{
    CHECK(number == SIGRTMIN && context && info->si_value.sival_int == signals_seen++);
    query();
}

static void signals_during_verbs_arrive_whole_and_in_order(void)
{
    struct sigaction action = { .sa_sigaction = count_in_order, .sa_flags = SA_SIGINFO }, seen;
    connect_pair(&a, &b);
    CHECK(signal(SIGRTMIN, leave) == SIG_DFL && signal(SIGRTMIN, leave) == leave);
    CHECK(!sigaction(SIGRTMIN, &action, &seen) && seen.sa_handler == leave && !(seen.sa_flags & SA_SIGINFO));
    if (!fork()) {
        for (int i = 0; i < 200; i++)
            CHECK(!sigqueue(getppid(), SIGRTMIN, (union sigval){ i }) && !usleep(i % 8 * 20));
        _exit(0);
    }
    for (int i = 0; signals_seen < 200; i++)
        i % 2 ? query() : write_and_poll();
    CHECK(!pthread_sigmask(SIG_BLOCK, NULL, &seen.sa_mask) && !sigismember(&seen.sa_mask, SIGRTMIN));
}

static void *call_with_a_cancellation_pending(void *reached)
{
    pthread_cancel(pthread_self());
    connect_pair(&a, &b);
    write_and_poll();
    clean_up();
    *(bool *)reached = true;
    pthread_testcancel();
    return NULL;
}

static void verbs_that_do_not_wait_are_no_cancellation_points(void)
{
    pthread_t thread;
    bool reached = false;
    void *result;
    CHECK(!pthread_create(&thread, NULL, call_with_a_cancellation_pending, &reached));
    CHECK(!pthread_join(thread, &result) && result == PTHREAD_CANCELED && reached);
}

static pthread_t main_thread;
static int line[2];

static void meet(struct endpoint *end, const char *host, int fd)
{
    equip(end, open_host(host));
    struct address ours = address_of(end), theirs;
    CHECK(write(fd, &ours, sizeof ours) > 0 && read(fd, &theirs, sizeof theirs) > 0);
    bring_up(end, theirs);
    CHECK(write(fd, "", 1) == 1 && read(fd, &theirs, 1) == 1);
}

static void use_rdma_cm(void)
{
    struct rdma_event_channel *first = rdma_create_event_channel(), *second = rdma_create_event_channel();
    struct rdma_cm_id *id;
    struct rdma_cm_event *event;
    struct sockaddr_in peer = { .sin_family = AF_INET, .sin_addr = { htobe32(0x7f000a01) } };
    CHECK(first && second && !rdma_create_id(first, &id, NULL, RDMA_PS_TCP) && !rdma_migrate_id(id, second));
    CHECK(!rdma_resolve_addr(id, NULL, (struct sockaddr *)&peer, 5000) && !rdma_get_cm_event(second, &event));
    CHECK(event->event == RDMA_CM_EVENT_ADDR_RESOLVED && !rdma_ack_cm_event(event) && !rdma_destroy_id(id));
    rdma_destroy_event_channel(second);
}

static void *outlive_main(void *unused)
{
    CHECK(!pthread_join(main_thread, NULL));
    while (!access("/proc/self/cwd", F_OK))
        sched_yield();
    meet(&b, "node1", line[1]);
    use_rdma_cm();
    CHECK(read(line[1], &(char){ 0 }, 1) == 1 && b.buffer[0] == 'x' && b.buffer[LONG_COPY - 1] == 'x');
    exit(0);
    return unused;
}

static void a_process_is_reached_after_its_main_thread_has_ended(void)
{
    CHECK(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, line));
    pid_t child = fork();
    if (!child) {
        main_thread = pthread_self();
        CHECK(!pthread_create(&(pthread_t){ 0 }, NULL, outlive_main, NULL));
        pthread_exit(NULL);
    }
    meet(&a, "node0", line[0]);
    memset(a.buffer, 'x', LONG_COPY);
    errno = EDOM;
    write_to_peer(&a, 8);
    write_to_peer(&a, LONG_COPY);
    CHECK(errno == EDOM);
    CHECK(write(line[0], "", 1) == 1 && status_of(child) == 0);
}

static void use_verbs(void)
{
    struct ibv_device_attr_ex device;
    struct ibv_qp_attr attr;
    struct ibv_qp_init_attr init;
    struct ibv_cq *cq;
    void *cq_context;
    open_with_a_channel();
    CHECK((a.cq = ibv_create_cq(a.context, 8, NULL, a.cq->channel, 0)) && !ibv_req_notify_cq(a.cq, false));
    connect_pair(&a, &b);
    CHECK(!ibv_query_device_ex(a.context, NULL, &device) && !ibv_query_qp(a.qp, &attr, IBV_QP_STATE, &init));
    send_and_receive();
    CHECK(!ibv_get_cq_event(a.cq->channel, &cq, &cq_context));
    ibv_ack_cq_events(cq, 1);
    write_and_poll();
    CHECK(!ibv_reg_mr(a.pd, (void *)8, 8, ALL_ACCESS));
    clean_up();
}

static void use_verbs_across_processes(void)
{
    static struct endpoint end;
    pid_t peer = fork_peer(&end, idle);
    write_to_peer(&end, 8);
    write_to_peer(&end, LONG_COPY);
    CHECK(!post(&end, IBV_WR_RDMA_READ, LONG_COPY) && !next_completion(end.cq).status);
    CHECK(!post_addition(&end, end.peer, 1) && !next_completion(end.cq).status);
    kill(peer, SIGKILL);
}

static void use_files(void)
{
    struct ifaddrs *addresses;
    DIR *directory = opendir("/sys/class/infiniband/hca0/ports");
    CHECK(directory && readdir(directory) && !getifaddrs(&addresses));
    int fd = open("/sys/class/infiniband/hca0/ports/1/state", O_RDONLY);
    CHECK(read(fd, &(char){ 0 }, 1) == 1 && !close(fd));
    CHECK((fd = open("/dev/infiniband/umad0", O_RDWR)) >= 0 && !close(fd));
}

static void *call_it(void *function)
{
    ((void (*)(void))function)();
    return NULL;
}

static void on_a_small_stack(void (*function)(void))
{
    pthread_t thread;
    pthread_attr_t attributes;
    size_t least = PTHREAD_STACK_MIN;
    CHECK(!pthread_attr_init(&attributes));
    CHECK(!pthread_attr_setstacksize(&attributes, least > SMALL_STACK ? least : SMALL_STACK));
    CHECK(!pthread_create(&thread, &attributes, call_it, function) && !pthread_join(thread, NULL));
}

static void a_small_stack_holds_verbs(void)
{
    on_a_small_stack(use_verbs);
}

static void a_small_stack_holds_verbs_across_processes(void)
{
    on_a_small_stack(use_verbs_across_processes);
}

static void a_small_stack_holds_rdma_cm(void)
{
    on_a_small_stack(use_rdma_cm);
}

static void a_small_stack_holds_files(void)
{
    on_a_small_stack(use_files);
}

static void poll_without_a_supervisor(void)
{
    struct ibv_wc wc;
    int count;
    connect_pair(&a, &b);
    CHECK(!ibv_poll_cq(a.cq, 1, &wc) && !kill(getppid(), SIGKILL));
    while (!(count = ibv_poll_cq(a.cq, 1, &wc)))
        ;
    CHECK(count == -EIO);
    puts("told");
}

const struct test_case cases[] = {
    CASE(mlockall_before_opening_locks_only_the_program),
    CASE(mlockall_after_opening_locks_only_the_program),
    CASE(closed_standard_descriptors_stay_closed),
    CASE(closing_every_unknown_descriptor_does_no_harm),
    CASE(a_handler_may_exit_and_clean_up_during_any_verb),
    CASE(signals_during_verbs_arrive_whole_and_in_order),
    CASE(verbs_that_do_not_wait_are_no_cancellation_points),
    CASE(a_process_is_reached_after_its_main_thread_has_ended),
    CASE(a_small_stack_holds_verbs),
    CASE(a_small_stack_holds_verbs_across_processes),
    CASE(a_small_stack_holds_rdma_cm),
    CASE(a_small_stack_holds_files),
    { "mlockall_without_proc", mlockall_needs_no_proc_in_a_program_without_verbs },
    { "exit_during_a_query", exit_during_a_query },
    { "poll_without_a_supervisor", poll_without_a_supervisor },
    { 0 },
};
