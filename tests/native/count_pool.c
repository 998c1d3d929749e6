/* Counts what one launch costs a sleeping pool, whatever cores the machine has. Its argument is the number of threads.
 * They finish each chunk in step, so that all look for more work at once, which is the worst case for stealing. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

enum { CHUNKS_EACH = 8 };

static atomic_int workers_seen, chunks, looks, claims, wakes, most_wakes;
static pthread_barrier_t in_step;

/* The shares are the only atomics that are used with an explicit order and lie outside the pool. */
#define COUNT(counter, at) ((size_t)((char *)(at) - (char *)&pool) >= sizeof pool && counter++)
#undef atomic_load_explicit
#undef atomic_fetch_add_explicit
#undef atomic_load
#define atomic_load(at) (*(at))
#define atomic_load_explicit(at, order) (COUNT(looks, at), *(at))
#define atomic_fetch_add_explicit(at, n, order) (COUNT(claims, at), __atomic_fetch_add(at, n, order))
#define pthread_cond_signal(condition) (note_wake(), pthread_cond_signal(condition))

static void note_wake(void) {
    static _Thread_local int own;
    wakes++, own++;
    for (int most = most_wakes; own > most && !atomic_compare_exchange_weak(&most_wakes, &most, own);) continue;
}

#include "threads.c"

static void finish_in_step(void **arrays, const int64_t *parameters, int64_t begin, int64_t end) {
    static _Thread_local bool seen;
    if (!seen) seen = true, workers_seen++;
    chunks++;
    pthread_barrier_wait(&in_step);
}

int main(int count, char **arguments) {
    if (count != 2 || threads_init()) return 2;
    int threads = atoi(arguments[1]);
    pthread_barrier_init(&in_step, NULL, threads);
    start_workers(threads - 1);
    threads_rest();
    void *none[1];
    Job job = {finish_in_step, none, 0, NULL, threads * CHUNKS_EACH, 1, 1, threads};
    if (threads_run(&job, NULL) != JOB_DONE) return 1;
    printf("%d %d %d %d %d %d\n", workers_seen, chunks, looks, claims, wakes, most_wakes);
    return 0;
}
