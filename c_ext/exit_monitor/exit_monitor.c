/*
 * Records how each process ends. It is preloaded into every process of a run that checks for crashes. Only a parent
 * learns a child's exit status, so the wait functions are interposed; and a process that crashes first records its
 * backtrace. ptrace would do this too, but shuts out debuggers and LeakSanitizer.
 *
 * A record is `KIND PID NUMBER NAME`, any stack or report, and a zero byte. hca_emu/runner/exit_monitor.py reads them.
 */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "descriptor.h"
#include "libc/next.h"
#include "stack.h"

static char path[PATH_MAX];

/* Append a record. With NULL `details` it has the caller's stack. Raw system calls are not cancellation points. */
static void record(const char *kind, pid_t pid, int number, const char *details)
{
    int saved_errno = errno, fd = above_stdio(syscall(SYS_openat, AT_FDCWD, path, O_WRONLY | O_APPEND | O_CLOEXEC));
    if (fd >= 0) {
        char text[2048];
        size_t length = snprintf(text, sizeof text, "%s %d %d %.15s\n", kind, pid, number,
                                 pid == getpid() ? program_invocation_short_name : "");
        if (details)
            length += snprintf(text + length, sizeof text - length, "%.1900s", details);
        else
            length += describe_stack(text + length, sizeof text - length, true);
        text[length] = '\0';
        syscall(SYS_write, fd, text, length + 1);
        syscall(SYS_close, fd);
    }
    errno = saved_errno;
}

static void on_crash(int number)
{
    record("ended", getpid(), -number, NULL);
    raise(number);
}

/* UBSan calls this for each report. Beside gcc's ASan it ignores log_path, and prints only on standard error. */
void __ubsan_on_report(void);
void __ubsan_on_report(void)
{
    void (*describe)(const char **, const char **, const char **, unsigned *, unsigned *, char **) =
        dlsym(RTLD_DEFAULT, "__ubsan_get_current_report_data");
    void (*next)(void) = dlsym(RTLD_NEXT, __func__);
    const char *kind, *message = "undefined behaviour", *file = "?";
    unsigned line = 0, column = 0;
    char *address, report[1024];
    if (describe)
        describe(&kind, &message, &file, &line, &column, &address);
    snprintf(report, sizeof report, "%s:%u:%u: runtime error: %s", file, line, column, message);
    record("ubsan", getpid(), 0, report);
    if (next)
        next();
}

__attribute__((constructor)) static void catch_crashes(void)
{
    static const int crashes[] = { SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT };
    snprintf(path, sizeof path, "%s", getenv(EXIT_MONITOR_VARIABLE) ?: "");
    prepare_to_describe_stacks();

    struct sigaction ours = { .sa_handler = on_crash, .sa_flags = SA_RESETHAND | SA_ONSTACK }, theirs;
    for (size_t i = 0; i < sizeof crashes / sizeof *crashes; i++)
        if (!sigaction(crashes[i], NULL, &theirs) && theirs.sa_handler == SIG_DFL)
            sigaction(crashes[i], &ours, NULL);
}

/* system() and pclose() wait inside libc, where we cannot see it, so a process also records its own normal exit. */
__attribute__((destructor)) static void record_exit(void)
{
    record("ended", getpid(), 0, "");
}

pid_t wait4(pid_t pid, int *status, int options, struct rusage *usage)
{
    int own_status;
    status = status ?: &own_status;
    pid = NEXT(wait4)(pid, status, options, usage);
    if (pid > 0 && (WIFEXITED(*status) || WIFSIGNALED(*status)))
        record("ended", pid, WIFEXITED(*status) ? WEXITSTATUS(*status) : -WTERMSIG(*status), "");
    return pid;
}

pid_t wait3(int *status, int options, struct rusage *usage)
{
    return wait4(-1, status, options, usage);
}

pid_t waitpid(pid_t pid, int *status, int options)
{
    return wait4(pid, status, options, NULL);
}

pid_t wait(int *status)
{
    return wait4(-1, status, 0, NULL);
}

int waitid(idtype_t type, id_t id, siginfo_t *info, int options)
{
    int result = NEXT(waitid)(type, id, info, options), code = !result && info && info->si_pid ? info->si_code : 0;
    if (code == CLD_EXITED || code == CLD_KILLED || code == CLD_DUMPED)
        record("ended", info->si_pid, code == CLD_EXITED ? info->si_status : -info->si_status, "");
    return result;
}

int kill(pid_t pid, int number)
{
    if (number == SIGTERM || number == SIGINT || number == SIGHUP)
        record("told_to_stop", pid, number, "");
    return syscall(SYS_kill, pid, number);
}

int killpg(pid_t group, int number)
{
    return group < 0 ? (errno = EINVAL, -1) : kill(-group, number);
}
