/* Print how many microseconds it takes to write 8 bytes to a process that is spinning on them. */
#define _GNU_SOURCE
#include <stdio.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#define WRITES 200000

static volatile long target;

static double seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(void)
{
    pid_t child = fork();
    if (!child) {
        alarm(60);
        while (target != WRITES)
            continue;
        return 0;
    }
    double start = seconds();
    for (long value = 1; value <= WRITES; value++) {
        struct iovec from = { &value, sizeof(value) }, to = { (void *)&target, sizeof(value) };
        if (process_vm_writev(child, &from, 1, &to, 1, 0) < 0) {
            perror("process_vm_writev");
            return 1;
        }
    }
    printf("%f\n", (seconds() - start) * 1e6 / WRITES);
    return wait(NULL) < 0;
}
