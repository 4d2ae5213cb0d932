/* The umad and issm files, through stock libibumad. node0 has LID 1, node1 LID 2, and the switch LID 3. */
#include "rig.h"

#include <fcntl.h>
#include <infiniband/umad.h>
#include <infiniband/umad_sm.h>
#include <infiniband/umad_types.h>
#include <pthread.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/mman.h>

#define MAD_BYTES 256
#define LONG_MAD_BYTES 50000
#define FOREVER_MS 600000
#define VENDOR_CLASS 0x33
#define OUI 0x123456
#define VENDOR_HEADER_BYTES 40
#define NOBODY 99
#define ENABLE_PKEY _IO(0x1b, 3)

struct packet {
    struct ib_user_mad header;
    union {
        struct umad_hdr common;
        struct umad_smp smp;
        struct umad_vendor_packet vendor;
        uint8_t bytes[LONG_MAD_BYTES];
    };
};

static int open_port(const char *host)
{
    setenv("HCA_EMU_HOST", host, true);
    int fd = umad_open_port(NULL, 0);
    CHECK(fd >= 0);
    return fd;
}

static int smp_agent(int fd)
{
    int agent = umad_register(fd, UMAD_CLASS_SUBN_LID_ROUTED, 1, 0, NULL);
    CHECK(agent >= 0);
    return agent;
}

static int try_vendor_agent(int fd, uint8_t version, bool serves, uint32_t flags, uint32_t *agent)
{
    struct umad_reg_attr attr = { VENDOR_CLASS, version, flags, { serves << UMAD_METHOD_GET }, OUI, 1 };
    return umad_register2(fd, &attr, agent);
}

static int vendor_agent(int fd, bool serves)
{
    uint32_t agent;
    CHECK(!try_vendor_agent(fd, 1, serves, 0, &agent));
    return agent;
}

static void address_get(struct packet *packet, uint8_t class, uint16_t lid, uint64_t tid)
{
    memset(packet, 0, sizeof packet->header + MAD_BYTES);
    packet->common = (struct umad_hdr){ 1, class, 1, UMAD_METHOD_GET, .tid = htobe64(tid) };
    packet->common.attr_id = htobe16(UMAD_SM_ATTR_NODE_DESC);
    if (class == VENDOR_CLASS)
        memcpy(packet->vendor.oui, "\x12\x34\x56", 3);
    umad_set_addr(packet, lid, class != UMAD_CLASS_SUBN_LID_ROUTED, 0, UMAD_QKEY);
}

static void ask(int fd, int agent, uint8_t class, uint16_t lid, uint64_t tid, int timeout_ms, int retries)
{
    struct packet packet;
    address_get(&packet, class, lid, tid);
    CHECK(!umad_send(fd, agent, &packet, MAD_BYTES, timeout_ms, retries));
}

static void ask_name(int fd, int agent, uint16_t lid, uint64_t tid)
{
    ask(fd, agent, UMAD_CLASS_SUBN_LID_ROUTED, lid, tid, FOREVER_MS, 0);
}

/* Returns the length of the MAD. */
static int receive(int fd, struct packet *packet)
{
    int length = LONG_MAD_BYTES;
    CHECK(umad_recv(fd, packet, &length, -1) >= 0);
    return length;
}

static uint32_t tid_of(const struct packet *packet)
{
    return be64toh(packet->common.tid);
}

/* Returns the transaction. */
static uint32_t expect_name(int fd, const char *name)
{
    struct packet packet;
    CHECK(receive(fd, &packet) == MAD_BYTES && !umad_status(&packet));
    CHECK(packet.common.method == UMAD_METHOD_GET_RESP && !strcmp((char *)packet.smp.data, name));
    return tid_of(&packet);
}

static void the_firmware_answers_while_the_supervisor_is_stopped(void)
{
    int fd = open_port("node0"), agent = smp_agent(fd), perf = umad_register(fd, UMAD_CLASS_PERF_MGMT, 1, 0, NULL);
    struct packet packet;
    ask_name(fd, agent, 1, 1);
    expect_name(fd, "node0 hca0");
    CHECK(!kill(getppid(), SIGSTOP));
    ask_name(fd, agent, 2, 0);
    address_get(&packet, UMAD_CLASS_PERF_MGMT, 3, 0xaaaaaaaa00000007);
    packet.common.attr_id = htobe16(UMAD_ATTR_CLASS_PORT_INFO);
    CHECK(!umad_send(fd, perf, &packet, MAD_BYTES, FOREVER_MS, 0));
    CHECK(expect_name(fd, "node1 hca0") == 0);
    receive(fd, &packet);
    CHECK(!kill(getppid(), SIGCONT));
    CHECK(packet.header.agent_id == (uint32_t)perf && !packet.common.status && packet.header.length == 320);
    CHECK(be16toh(packet.header.addr.lid) == 3 && be32toh(packet.header.addr.qpn) == 1);
    CHECK(tid_of(&packet) == 7 && be64toh(packet.common.tid) >> 32 != 0xaaaaaaaa && !readable(fd, 0));
}

static void silence_gives_the_request_back_with_etimedout(void)
{
    int fd = open_port("node0"), smp = smp_agent(fd), server = open_port("node1");
    struct packet packet;
    ask(fd, smp, UMAD_CLASS_SUBN_LID_ROUTED, NOBODY, 5, 10, 1);
    CHECK(receive(fd, &packet) == sizeof packet.common && umad_status(&packet) == ETIMEDOUT);
    CHECK(tid_of(&packet) == 5 && be16toh(packet.header.addr.lid) == NOBODY);

    vendor_agent(server, true);
    ask(fd, vendor_agent(fd, false), VENDOR_CLASS, 2, 6, 10, 2);
    receive(fd, &packet);
    CHECK(umad_status(&packet) == ETIMEDOUT && packet.header.agent_id == 1 && tid_of(&packet) == 6);
    for (int tries = 0; tries < 3; tries++)
        CHECK(receive(server, &packet) == MAD_BYTES && tid_of(&packet) == 6);
    CHECK(!readable(server, 0) && !readable(fd, 0));
}

static void faults_reach_the_firmwares_mads(void)
{
    int fd = open_port("node0"), agent = smp_agent(fd);
    struct packet packet;
    ctl("fault drop mad=sm.NodeDescription method=Get times=3");
    ask(fd, agent, UMAD_CLASS_SUBN_LID_ROUTED, 2, 1, 10, 1);
    receive(fd, &packet);
    CHECK(umad_status(&packet) == ETIMEDOUT);
    ask(fd, agent, UMAD_CLASS_SUBN_LID_ROUTED, 2, 2, 10, 10000);
    CHECK(expect_name(fd, "node1 hca0") == 2);

    /* So brief that the answer reaches the supervisor before word of its request does. */
    ctl("fault delay 1us mad=sm method=GetResp");
    for (uint32_t tid = 3; tid < 50; tid++) {
        ask_name(fd, agent, 3, tid);
        CHECK(expect_name(fd, "switch0") == tid);
    }
}

static void unread_answers_are_all_kept(void)
{
    enum { COUNT = 1500 };
    static bool seen[COUNT];
    int fd = open_port("node0"), agent = smp_agent(fd);
    for (int tid = 0; tid < COUNT; tid++)
        ask_name(fd, agent, 2, tid);
    for (int count = 0; count < COUNT; count++) {
        uint32_t tid = expect_name(fd, "node1 hca0");
        CHECK(tid < COUNT && !seen[tid]);
        seen[tid] = true;
    }
    CHECK(!readable(fd, 0));
}

static void a_long_mad_crosses_by_rmpp_and_waits_for_a_buffer_that_fits(void)
{
    static struct packet packet, got;
    int client = open_port("node0"), server = open_port("node1"), agent = vendor_agent(server, true);
    ask(client, vendor_agent(client, false), VENDOR_CLASS, 2, 9, FOREVER_MS, 0);
    receive(server, &packet);
    packet.common.method = UMAD_METHOD_GET_RESP;
    for (int i = VENDOR_HEADER_BYTES; i < LONG_MAD_BYTES; i++)
        packet.bytes[i] = i % 251;
    REFUSED(umad_send(server, agent, &packet, LONG_MAD_BYTES, 0, 0), EINVAL);
    packet.vendor.rmpp_hdr.rmpp_rtime_flags = UMAD_RMPP_FLAG_ACTIVE;
    CHECK(!umad_send(server, agent, &packet, LONG_MAD_BYTES, 0, 0));

    int length = MAD_BYTES;
    CHECK(umad_recv(client, &got, &length, -1) == -ENOSPC && length == LONG_MAD_BYTES && readable(client, 0));
    CHECK(receive(client, &got) == LONG_MAD_BYTES && tid_of(&got) == 9 && !readable(client, 0));
    CHECK(!memcmp(got.vendor.data, packet.vendor.data, LONG_MAD_BYTES - VENDOR_HEADER_BYTES));
}

static void a_program_that_does_its_own_rmpp_gets_segments(void)
{
    static struct packet packet;
    uint32_t agent;
    int client = open_port("node0"), server = open_port("node1");
    CHECK(!try_vendor_agent(server, 1, true, UMAD_USER_RMPP, &agent));
    address_get(&packet, VENDOR_CLASS, 2, 1);
    packet.vendor.rmpp_hdr.rmpp_rtime_flags = UMAD_RMPP_FLAG_ACTIVE;
    CHECK(!umad_send(client, vendor_agent(client, false), &packet, 1000, 0, 0));
    CHECK(receive(server, &packet) == MAD_BYTES && be32toh(packet.vendor.rmpp_hdr.seg_num) == 1);
}

static void registrations_are_checked(void)
{
    int fd = open_port("node0"), other = open_port("node0");
    uint32_t agent;
    CHECK(vendor_agent(fd, true) == 0 && try_vendor_agent(other, 1, true, 0, &agent) == EINVAL);
    CHECK(!try_vendor_agent(other, 2, true, 0, &agent) && try_vendor_agent(other, 3, true, 2, &agent) == EINVAL);
    CHECK(!umad_unregister(fd, 0) && vendor_agent(other, true) == 1);
    REFUSED(umad_unregister(fd, 0), EINVAL);
    REFUSED(umad_register(fd, 0x60, 1, 0, NULL) < 0, EINVAL);
    REFUSED(umad_register(fd, UMAD_CLASS_PERF_MGMT, 1, 1, NULL) < 0, EINVAL);
    REFUSED(ioctl(fd, ENABLE_PKEY), EINVAL);
    for (int count = 0; count < UMAD_CA_MAX_AGENTS; count++)
        CHECK(smp_agent(fd) == count);
    REFUSED(umad_register(fd, UMAD_CLASS_SUBN_LID_ROUTED, 1, 0, NULL) < 0, ENOMEM);
}

static void bad_reads_and_writes_are_refused(void)
{
    int fd = open_port("node0"), agent = smp_agent(fd), gone = smp_agent(fd);
    void *unmapped = mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct packet packet;
    CHECK(!umad_unregister(fd, gone));
    REFUSED(read(fd, &packet, sizeof packet) < 0, EAGAIN);
    ask_name(fd, agent, 2, 1);
    address_get(&packet, UMAD_CLASS_SUBN_LID_ROUTED, 2, 2);
    REFUSED(umad_send(fd, gone, &packet, MAD_BYTES, 100, 0), EINVAL);
    REFUSED(umad_send(fd, 4000, &packet, MAD_BYTES, 100, 0), EINVAL);
    REFUSED(umad_send(fd, agent, &packet, 20, 100, 0), EINVAL);
    umad_set_pkey(&packet, 5000);
    REFUSED(umad_send(fd, agent, &packet, MAD_BYTES, 100, 0), EINVAL);
    REFUSED(read(fd, &packet, 100) < 0, EINVAL);
    CHECK(!munmap(unmapped, 4096));
    REFUSED(write(fd, unmapped, 320) < 0, EFAULT);
    CHECK(expect_name(fd, "node1 hca0") == 1);
    ask_name(fd, agent, NOBODY, 3);
    address_get(&packet, UMAD_CLASS_SUBN_LID_ROUTED, NOBODY, 3);
    REFUSED(umad_send(fd, agent, &packet, MAD_BYTES, 100, 0), EINVAL); /* the same transaction */
}

static void the_header_without_a_pkey_index_works(void)
{
    enum { OLD_HEADER_BYTES = 56 };
    struct packet packet;
    int fd = open("/dev/infiniband/umad0", O_RDWR);
    address_get(&packet, UMAD_CLASS_SUBN_LID_ROUTED, 2, 1);
    packet.header.agent_id = smp_agent(fd);
    packet.header.timeout_ms = FOREVER_MS;
    memmove((char *)&packet + OLD_HEADER_BYTES, packet.bytes, MAD_BYTES);
    CHECK(write(fd, &packet, OLD_HEADER_BYTES + MAD_BYTES) == OLD_HEADER_BYTES + MAD_BYTES);
    CHECK(read(fd, &packet, sizeof packet) == OLD_HEADER_BYTES + MAD_BYTES);
    CHECK(!strcmp((char *)&packet + OLD_HEADER_BYTES + 64, "node1 hca0"));
}

enum { THREADS = 4, EACH = 500 };

static void *ask_many(void *fd)
{
    static _Atomic uint32_t tids;
    for (int count = 0; count < EACH; count++)
        ask_name(*(int *)fd, 0, 2, tids++);
    return NULL;
}

static void threads_and_children_share_a_file(void)
{
    pthread_t threads[THREADS];
    int fd = open_port("node0"), sum = 0;
    smp_agent(fd);
    for (int i = 0; i < THREADS; i++)
        pthread_create(&threads[i], NULL, ask_many, &fd);
    for (int count = 0; count < THREADS * EACH; count++)
        sum += expect_name(fd, "node1 hca0");
    for (int i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    CHECK(sum == THREADS * EACH * (THREADS * EACH - 1) / 2);

    int copy = dup(fd);
    pid_t child = fork();
    if (child)
        close(fd);
    ask_name(copy, 0, 3, !child);
    if (!child)
        _exit(0);
    CHECK(!status_of(child) && expect_name(copy, "switch0") + expect_name(copy, "switch0") == 1);
}

static void *read_with_no_room(void *fd)
{
    for (char byte;;)
        CHECK(read(*(int *)fd, &byte, 1) < 0);
    return NULL;
}

/* A request that timed out is held by the supervisor, and the firmware's answers are queued behind it. */
static void a_short_read_takes_nothing_from_another_reader(void)
{
    static int fd;
    pthread_t thread;
    struct packet packet;
    int agent = smp_agent(fd = open_port("node0"));
    pthread_create(&thread, NULL, read_with_no_room, &fd);
    for (uint32_t round = 0; round < 300; round++) {
        ask(fd, agent, UMAD_CLASS_SUBN_LID_ROUTED, NOBODY, round, 1, 0);
        int names = 0;
        for (bool has_timed_out = false; !has_timed_out || names;) {
            if (!has_timed_out && !names)
                for (; names < 4; names++)
                    ask_name(fd, agent, 2, 1000 + names);
            CHECK(readable(fd, 10000));
            if (read(fd, &packet, sizeof packet) < 0)
                CHECK(errno == EAGAIN);
            else if (umad_status(&packet))
                has_timed_out = true;
            else
                names--;
        }
    }
}

static bool says_it_has_an_sm(void)
{
    umad_port_t port;
    CHECK(!umad_get_port(NULL, 0, &port) && !umad_release_port(&port));
    return be32toh(port.capmask) & IBV_PORT_SM;
}

static void a_killed_process_gives_up_its_agents_and_issm(void)
{
    int ready[2];
    CHECK(!pipe(ready) && !says_it_has_an_sm());
    pid_t child = fork();
    if (!child) {
        int fd = open_port("node0");
        vendor_agent(fd, true);
        ask_name(fd, smp_agent(fd), NOBODY, 1);
        CHECK(open("/dev/infiniband/issm0", O_RDWR) >= 0 && write(ready[1], "", 1) == 1);
        pause();
    }
    CHECK(readable(ready[0], -1) && says_it_has_an_sm());
    REFUSED(open("/dev/infiniband/issm0", O_RDWR | O_NONBLOCK) < 0, EAGAIN);
    CHECK(!kill(child, SIGKILL) && status_of(child));
    vendor_agent(open_port("node0"), true);
    CHECK(!says_it_has_an_sm());
}

static _Atomic pid_t waiter;

static void *await_issm(void *fd)
{
    waiter = gettid();
    *(_Atomic int *)fd = open("/dev/infiniband/issm0", O_RDWR);
    return NULL;
}

static void a_second_sm_waits_for_the_first(void)
{
    pthread_t thread;
    _Atomic int first = open("/dev/infiniband/issm0", O_RDWR), second = 0;
    pthread_create(&thread, NULL, await_issm, &second);
    await_asleep(&waiter);
    ctl("status");
    CHECK(first >= 0 && !second && !close(first) && !pthread_join(thread, NULL));
    CHECK(second > 0 && says_it_has_an_sm());
}

static void check_a_wait_ends_in_eio(const char *command)
{
    struct packet packet;
    int fd = open_port("node0"), agent = smp_agent(fd), length = MAD_BYTES;
    ask_name(fd, agent, NOBODY, 1);
    CHECK(!system(command) && umad_recv(fd, &packet, &length, -1) == -EIO);
    address_get(&packet, UMAD_CLASS_SUBN_LID_ROUTED, NOBODY, 2);
    REFUSED(umad_send(fd, agent, &packet, MAD_BYTES, 100, 0), EIO);
    CHECK(!umad_close_port(fd));
}

static void a_removed_device_ends_a_wait(void)
{
    check_a_wait_ends_in_eio("hca-emu ctl device node0 remove");
}

static void outlive_the_supervisor(void)
{
    char command[32];
    snprintf(command, sizeof command, "kill -KILL %d", getppid());
    check_a_wait_ends_in_eio(command);
    puts("survived");
}

const struct test_case cases[] = {
    CASE(the_firmware_answers_while_the_supervisor_is_stopped),
    CASE(silence_gives_the_request_back_with_etimedout),
    CASE(faults_reach_the_firmwares_mads),
    CASE(unread_answers_are_all_kept),
    CASE(a_long_mad_crosses_by_rmpp_and_waits_for_a_buffer_that_fits),
    CASE(a_program_that_does_its_own_rmpp_gets_segments),
    CASE(registrations_are_checked),
    CASE(bad_reads_and_writes_are_refused),
    CASE(the_header_without_a_pkey_index_works),
    CASE(threads_and_children_share_a_file),
    CASE(a_short_read_takes_nothing_from_another_reader),
    CASE(a_killed_process_gives_up_its_agents_and_issm),
    CASE(a_second_sm_waits_for_the_first),
    CASE(a_removed_device_ends_a_wait),
    { "outlive_the_supervisor", outlive_the_supervisor },
    { 0 },
};
