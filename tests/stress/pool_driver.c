/* Works the thread pool from several callers, with a kernel that the sanitizers can see into, as
 * they cannot into generated code. Its argument is the number of jobs for each caller. */
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "threads.h"

enum { CALLERS = 3, MOST_UNITS = 300 };

static int jobs;

static void run_job(unsigned *seed, int may_nest);

/* geometry: the bytes of scratch, and whether unit 0 runs a job of its own */
static void count_visits(void **arrays, const int64_t *geometry, int64_t begin, int64_t end) {
    char *visits = arrays[0], *scratch = arrays[1];
    if (geometry[0]) memset(scratch, (char)begin, geometry[0]);
    unsigned seed = (unsigned)end;
    if (geometry[1] && begin == 0) run_job(&seed, 0);
    if (geometry[0] && scratch[geometry[0] - 1] != (char)begin) abort();
    for (int64_t unit = begin; unit < end; unit++) visits[unit]++;
}

static int now_and_then(void *seed) { return rand_r(seed) % 64 == 0; }

static void run_job(unsigned *seed, int may_nest) {
    int64_t units = rand_r(seed) % MOST_UNITS, chunk = 1 + rand_r(seed) % 9;
    int64_t geometry[] = {rand_r(seed) % 3 * 700, may_nest && rand_r(seed) % 8 == 0};
    char *visits = calloc(units, 1);
    void *arrays[] = {visits};
    Job job = {count_visits, arrays, 1, geometry, units, chunk, 1, 1 + rand_r(seed) % 12, geometry[0],
               rand_r(seed) % 2};
    Interrupt interrupt = {now_and_then, seed};
    JobOutcome outcome = threads_run(&job, rand_r(seed) % 2 ? &interrupt : NULL);
    for (int64_t unit = 0; unit < units; unit++)
        if (visits[unit] > 1 || (outcome == JOB_DONE && !visits[unit])) abort();
    free(visits);
}

static void *call(void *number) {
    unsigned seed = (unsigned)(size_t)number;
    for (int i = 0; i < jobs; i++) {
        run_job(&seed, 1);
        if (rand_r(&seed) % 100 == 0) threads_rest();
    }
    return NULL;
}

int main(int count, char **arguments) {
    if (count != 2 || threads_init()) return 2;
    jobs = atoi(arguments[1]);
    pthread_t callers[CALLERS];
    for (size_t i = 0; i < CALLERS; i++) pthread_create(&callers[i], NULL, call, (void *)(i + 1));
    for (size_t i = 0; i < CALLERS; i++) pthread_join(callers[i], NULL);
    call(NULL);
    return threads_started() ? 0 : 1;
}
