/* Makes the driver calls that it reads, one to a line, and prints each one's result and outputs.
 *
 *   NAME ARGUMENT...            a number; `@` for an output; `xHEX` for a pointer to those bytes
 *   threads COUNT TIMES BYTES   each thread allocates TIMES times and keeps it; prints how many were admitted
 *   churn COUNT TIMES BYTES     the same, but each allocation is freed at once
 *   fork                        the child reads on, and the parent after `exit`; prints the child's process ID
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

typedef unsigned long long u64;
enum { MOST = 11, WORDS = 32 };

static int call(const char *name, const u64 *a) {
    void *library = dlopen(name[0] == 'n' ? "libnvidia-ml.so.1" : "libcuda.so.1", RTLD_NOW);
    int (*function)(u64, u64, u64, u64, u64, u64, u64, u64, u64, u64, u64) = dlsym(library, name);
    return function ? function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]) : -1;
}
#define CALL(name, ...) call(#name, (u64[MOST]){__VA_ARGS__})

static u64 context, times, bytes;
static _Atomic int admitted;

static void *allocate(void *frees) {
    CALL(cuCtxSetCurrent, context);
    for (u64 i = 0, pointer; i < times; i++) {
        if (CALL(cuMemAlloc_v2, (u64)&pointer, bytes)) continue;
        admitted++;
        if (frees) CALL(cuMemFree_v2, pointer);
    }
    return NULL;
}

static int race(const u64 *arguments, void *frees) {
    pthread_t threads[WORDS];
    CALL(cuCtxGetCurrent, (u64)&context);
    admitted = 0;
    times = arguments[1];
    bytes = arguments[2];
    for (u64 i = 0; i < arguments[0]; i++) pthread_create(&threads[i], NULL, allocate, frees);
    for (u64 i = 0; i < arguments[0]; i++) pthread_join(threads[i], NULL);
    return admitted;
}

static void answer(char *line) {
    u64 arguments[MOST] = {0}, memory[MOST][WORDS] = {0};
    char *name = strtok(line, " \n"), *word;
    int count = 0;
    for (; (word = strtok(NULL, " \n")); count++) {
        arguments[count] = *word == '@' || *word == 'x' ? (u64)memory[count] : strtoull(word, NULL, 10);
        for (int i = 0; *word == 'x' && word[1 + 2 * i]; i++)
            sscanf(word + 1 + 2 * i, "%2hhx", (unsigned char *)memory[count] + i);
    }
    if (!strcmp(name, "exit")) _exit(0);
    if (!strcmp(name, "fork"))
        printf("%d", fork() ? wait(NULL) * 0 : getpid());
    else if (!strcmp(name, "threads"))
        printf("%d", race(arguments, NULL));
    else if (!strcmp(name, "churn"))
        printf("%d", race(arguments, name));
    else
        printf("%d", call(name, arguments));
    for (int i = 0; i < count; i++)
        for (int w = 0; arguments[i] == (u64)memory[i] && w < 5; w++) printf(w ? ",%llu" : " %llu", memory[i][w]);
    puts("");
    fflush(stdout);
}

int main(void) {
    char line[1024];
    /* So that a child does not take what was meant for its parent. */
    setvbuf(stdin, NULL, _IONBF, 0);
    while (fgets(line, sizeof line, stdin)) answer(line);
    return 0;
}
