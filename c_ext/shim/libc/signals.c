/*
 * Deferring signal handlers while a thread is inside a verb. With a real device a control verb is one system call, so a
 * handler never finds one half done, and many handlers destroy verbs objects or call exit. Our verbs hold locks, so
 * such a handler would deadlock.
 *
 * Blocking signals would cost the data path two system calls. Instead each handler is wrapped in on_signal, which
 * postpones the signal until the thread holds no lock.
 */
#include "libc.h"

#include <signal.h>
#include <ucontext.h>

typedef void (*handler)(int, siginfo_t *, void *);

static _Atomic handler handlers[NSIG];
static _Atomic bool wants_info[NSIG];

static _Thread_local volatile unsigned critical_depth;
static _Thread_local int cancel_state;
static _Thread_local volatile uint64_t deferred; /* a bit for each signal that we have blocked and sent again */
static _Thread_local siginfo_t held;             /* see on_signal */

static uint64_t bit_of(int number)
{
    return UINT64_C(1) << (number - 1);
}

static void add_signals(sigset_t *set, uint64_t bits)
{
    for (int number = 1; number < NSIG; number++)
        if (bits & bit_of(number))
            sigaddset(set, number);
}

static void send_again(siginfo_t info)
{
    syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), info.si_signo, &info);
}

static void deliver_deferred(void);

static bool must_wait(void)
{
    return critical_depth || (thread_actor && hca_call_on_leaving(thread_actor, deliver_deferred));
}

static NOINLINE void deliver_deferred(void)
{
    if (must_wait())
        return;
    sigset_t set;
    sigemptyset(&set);
    add_signals(&set, __atomic_exchange_n(&deferred, 0, __ATOMIC_RELAXED));
    siginfo_t info = held;
    held.si_signo = 0;
    pthread_sigmask(SIG_UNBLOCK, &set, NULL);
    if (info.si_signo)
        send_again(info);
}

void enter_critical(void)
{
    if (!critical_depth++)
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancel_state);
}

void leave_critical(void)
{
    if (critical_depth == 1)
        pthread_setcancelstate(cancel_state, NULL);
    if (!--critical_depth && unlikely(deferred))
        deliver_deferred();
}

static void on_signal(int number, siginfo_t *info, void *context);

/* The signal is left pending, and blocked by the mask that our return restores. */
static NOINLINE void defer(int number, siginfo_t *info, ucontext_t *context)
{
    PRESERVE_ERRNO;
    struct sigaction action;
    sigfillset(&action.sa_mask);
    pthread_sigmask(SIG_BLOCK, &action.sa_mask, NULL);
    bool is_back = deferred & bit_of(number);
    deferred |= bit_of(number);
    add_signals(&context->uc_sigmask, deferred); /* with any that interrupted this handler */
    if (!NEXT(sigaction)(number, NULL, &action) && action.sa_flags & SA_RESETHAND && action.sa_handler == SIG_DFL) {
        action.sa_sigaction = on_signal;
        NEXT(sigaction)(number, &action, NULL);
    }
    if (is_back)
        held = *info;
    else
        send_again(*info);
}

/*
 * Valgrind and ThreadSanitizer ignore our change to the signal mask, so a deferred signal arrives again at once. One
 * such signal is kept in `held`; while it is there, others run their handlers.
 */
static void on_signal(int number, siginfo_t *info, void *context)
{
    if (!held.si_signo && must_wait())
        defer(number, info, context);
    else
        handlers[number](number, info, context);
}

/* A synchronous signal cannot be deferred. */
static bool is_to_wrap(int number, const struct sigaction *action)
{
    uint64_t faults = bit_of(SIGSEGV) | bit_of(SIGBUS) | bit_of(SIGILL) | bit_of(SIGFPE) | bit_of(SIGTRAP) |
                      bit_of(SIGSYS) | bit_of(SIGABRT);
    return !(faults & bit_of(number)) && action->sa_handler != SIG_DFL && action->sa_handler != SIG_IGN;
}

int sigaction(int number, const struct sigaction *action, struct sigaction *old)
{
    if (number < 1 || number >= NSIG)
        return NEXT(sigaction)(number, action, old);
    handler previous = handlers[number];
    bool wanted_info = wants_info[number];
    struct sigaction wrapped;
    if (action && is_to_wrap(number, action)) {
        wrapped = *action;
        if (action->sa_sigaction != on_signal) {
            handlers[number] = action->sa_sigaction;
            wants_info[number] = action->sa_flags & SA_SIGINFO;
        }
        wrapped.sa_sigaction = on_signal;
        wrapped.sa_flags |= SA_SIGINFO;
        action = &wrapped;
    }
    int result = NEXT(sigaction)(number, action, old);
    if (!result && old && old->sa_sigaction == on_signal) {
        old->sa_sigaction = previous;
        old->sa_flags &= wanted_info ? ~0 : ~SA_SIGINFO;
    }
    return result;
}

/* libc knows which flags each of its older functions sets, so it installs the handler and we then wrap it. */
static sighandler_t install(__typeof__(signal) *function, int number, sighandler_t wanted)
{
    struct sigaction action, old = { .sa_handler = function(number, wanted) };
    if (old.sa_sigaction == on_signal)
        old.sa_sigaction = handlers[number];
    if (old.sa_handler != SIG_ERR && !NEXT(sigaction)(number, NULL, &action) && is_to_wrap(number, &action))
        sigaction(number, &action, NULL);
    return old.sa_handler;
}

sighandler_t signal(int number, sighandler_t wanted)
{
    return install(NEXT(signal), number, wanted);
}

/* Under a strict -std, <signal.h> turns signal() into this. */
sighandler_t __sysv_signal(int number, sighandler_t wanted)
{
    return install(NEXT(__sysv_signal), number, wanted);
}
ALIAS(sysv_signal, __sysv_signal);
