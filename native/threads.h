/* The thread pool. It knows nothing of Python, so it runs with the GIL released. */
#ifndef KERNELWISE_THREADS_H
#define KERNELWISE_THREADS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_THREADS 256
#define MAX_ARRAYS 64

/* Every native kernel, generated or a user's, does the units of work from begin to end. */
typedef void (*KernelFunction)(void **arrays, const int64_t *parameters, int64_t begin, int64_t end);

typedef struct {
    KernelFunction function;
    void **arrays;
    int array_count;
    const int64_t *parameters;
    int64_t units;
    int64_t chunk;  /* units per call; work is stolen and interrupted between chunks */
    int64_t grain;  /* the function sees begin and end multiplied by this */
    int threads;
    size_t scratch; /* bytes per thread, passed as arrays[array_count] */
    bool flushes;   /* the function treats subnormals as zero */
} Job;

/* The calling thread polls this between chunks. A nonzero result abandons the job. */
typedef struct {
    int (*requested)(void *context);
    void *context;
} Interrupt;

typedef enum { JOB_DONE, JOB_INTERRUPTED, JOB_OUT_OF_MEMORY } JobOutcome;

int threads_init(void);
JobOutcome threads_run(const Job *job, const Interrupt *interrupt);
/* Calls the job's function once, on this thread. */
void run_units(const Job *job, void **arrays, int64_t begin, int64_t end);
/* GOMP_parallel's type. While one is set, this thread's launches run on its OpenMP team. */
typedef void (*OpenMpParallel)(void (*)(void *), void *, unsigned threads, unsigned flags);
OpenMpParallel threads_swap_openmp(OpenMpParallel parallel);
int threads_started(void);
/* Returns once every worker sleeps, as they do after a pause between calls. */
void threads_rest(void);
int64_t now_ns(void);

#endif
