/* usage: sandbox RULE COMMAND...    Runs COMMAND under a seccomp filter, as a container or a service manager would. */
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define SKIP(value, if_equal, if_not) BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, value, if_equal, if_not)
#define RETURN(action) BPF_STMT(BPF_RET | BPF_K, action)
#define ANY_FLAGS 0

static const struct rule {
    const char *name;
    unsigned calls[2], flags, action;
} rules[] = {
    { "refuse-copies", { SYS_process_vm_readv, SYS_process_vm_writev }, ANY_FLAGS, SECCOMP_RET_ERRNO | EPERM },
    { "deny-copies", { SYS_process_vm_readv, SYS_process_vm_writev }, ANY_FLAGS, SECCOMP_RET_ERRNO | EACCES },
    { "kill-copies", { SYS_process_vm_readv, SYS_process_vm_writev }, ANY_FLAGS, SECCOMP_RET_KILL_PROCESS },
    { "refuse-namespaces", { SYS_unshare, SYS_setns }, ANY_FLAGS, SECCOMP_RET_ERRNO | EPERM },
    /* A filter cannot see paths, but nothing else in these tests is opened as /proc/self/mem is. */
    { "refuse-memory-file", { SYS_openat, SYS_openat }, O_RDWR | O_CLOEXEC, SECCOMP_RET_ERRNO | EACCES },
};

static int install(const struct rule *rule)
{
    struct sock_filter steps[] = {
        LOAD(nr),
        SKIP(rule->calls[0], 1, 0),
        SKIP(rule->calls[1], 0, 3),
        LOAD(args[2]),
        SKIP(rule->flags, 0, rule->flags != ANY_FLAGS),
        RETURN(rule->action),
        RETURN(SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = { sizeof steps / sizeof *steps, steps };
    return prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter);
}

int main(int argc, char **argv)
{
    for (size_t i = 0; argc > 2 && i < sizeof rules / sizeof *rules; i++)
        if (!strcmp(argv[1], rules[i].name) && !install(&rules[i]))
            execvp(argv[2], argv + 2);
    perror("sandbox");
    return 125;
}
