#include "system.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>
#include <unistd.h>

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;

u64 now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

void sleep_for(u64 nanoseconds) { nanosleep(&(struct timespec){nanoseconds / SECOND, nanoseconds % SECOND}, NULL); }

void say(const char *format, ...) {
    char text[400], line[sizeof text + 16];
    va_list values;
    va_start(values, format);
    vsnprintf(text, sizeof text, format, values);
    va_end(values);
    /* Not through stdio, whose buffer and lock are the program's. */
    (void)!write(STDERR_FILENO, line, snprintf(line, sizeof line, "gpuslice: %s\n", text));
}

static void after_fork(void) {
    /* The thread that held it, if any, is not in the child. */
    mutex = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    forget_slot();
    forget_joining();
    forget_nvml();
    forget_managed();
    forget_pools();
}

void lock(void) {
    /* Not in a constructor, which every program of the container would run. */
    static atomic_flag registered = ATOMIC_FLAG_INIT;
    if (!atomic_flag_test_and_set(&registered)) pthread_atfork(NULL, NULL, after_fork);
    pthread_mutex_lock(&mutex);
}

void unlock(void) { pthread_mutex_unlock(&mutex); }
