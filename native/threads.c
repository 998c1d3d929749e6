/* The thread pool. Each thread owns one share of a job's units, so it touches the same memory from call to
 * call; a thread that finishes early steals chunks from the other shares. The caller works too, and never
 * waits for a worker that has not woken yet. A call that finds the pool busy, from another thread or from
 * inside a kernel, runs inline. Workers take the caller's floating-point mode for each job, so a result does
 * not depend on which thread computed it.
 *
 * In a server there are often more busy threads than cores. A worker then adds no work done, and the caller waits
 * for each chunk that the worker is preempted in. So a launch leaves a core to each of the process's other callers,
 * and a worker that keeps losing its core to other processes stands aside for a while. */
#include "threads.h"

#include "float_mode.h"

#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Workers spin long enough to bridge the Python code between two ops, yet soon look idle. */
#define SPIN_NS 500000
#define SPINS_PER_YIELD 256
/* A yield takes about a microsecond on a free core, and a time slice of milliseconds on one that is shared. */
#define DISPLACED_NS 500000
/* A worker that is displaced again within a few time slices stands aside, for twice as long each time. */
#define AGAIN_NS 20000000
#define MIN_ASIDE_NS 1000000
#define MAX_ASIDE_NS 32000000
/* Shared fields are two cache lines apart, because processors prefetch lines in pairs. */
#define OWN_LINES _Alignas(128)

enum { IDLE, INVITED, WORKING };

typedef struct {
    OWN_LINES atomic_int state;
    atomic_bool asleep;
    pthread_mutex_t mutex;
    pthread_cond_t invited;
    int64_t displaced_at, aside; /* when it last lost its core, and how long it then stood aside */
    OWN_LINES _Atomic int64_t next;
    int64_t end;
} Worker;

/* Worker 0 stands for the calling thread: only its share is used. */
static Worker workers[MAX_THREADS];
static struct {
    OWN_LINES atomic_bool busy;
    atomic_int started;
    atomic_int callers; /* threads within threads_run */
    OWN_LINES const Job *job;
    int shares;
    FloatMode float_mode; /* the caller's */
    atomic_bool abandoned;
    atomic_bool resting;
    atomic_int borrowed; /* OpenMP's threads that have worked for us */
    bool forked;         /* OpenMP hangs in a forked child */
} pool;

typedef struct {
    size_t size;
    _Alignas(64) char bytes[];
} Scratch;

static pthread_key_t scratch_key;

int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

/* Does one iteration of a busy wait. Now and then it yields the core, and then returns true. */
static bool spin(unsigned *turns) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
    if (++*turns % SPINS_PER_YIELD) return false;
    sched_yield();
    return true;
}

/* Takes the scratch out of thread-local storage while in use, so that a nested launch cannot share it. */
static Scratch *borrow_scratch(size_t size) {
    Scratch *scratch = pthread_getspecific(scratch_key);
    pthread_setspecific(scratch_key, NULL);
    if (scratch && scratch->size >= size) return scratch;
    free(scratch);
    void *memory;
    if (posix_memalign(&memory, 64, sizeof(Scratch) + size)) return NULL;
    scratch = memory;
    scratch->size = size;
    return scratch;
}

static void return_scratch(Scratch *scratch) {
    free(pthread_getspecific(scratch_key));
    if (pthread_setspecific(scratch_key, scratch)) free(scratch);
}

/* Work through `count` shares, starting with share `own`. */
static JobOutcome work(const Job *job, Worker *shares, int count, int own, const Interrupt *interrupt) {
    void *arrays[MAX_ARRAYS + 1];
    memcpy(arrays, job->arrays, job->array_count * sizeof(void *));
    Scratch *scratch = NULL;
    if (job->scratch && !(scratch = borrow_scratch(job->scratch))) return JOB_OUT_OF_MEMORY;
    arrays[job->array_count] = scratch ? scratch->bytes : NULL;

    JobOutcome outcome = JOB_DONE;
    for (int i = 0; i < count && outcome == JOB_DONE; i++) {
        Worker *share = &shares[(own + i) % count];
        while (outcome == JOB_DONE) {
            int64_t begin = atomic_fetch_add_explicit(&share->next, job->chunk, memory_order_relaxed);
            if (begin >= share->end) break;
            int64_t end = share->end - begin > job->chunk ? begin + job->chunk : share->end;
            job->function(arrays, job->parameters, begin * job->grain, end * job->grain);
            if (interrupt ? interrupt->requested(interrupt->context) : own && atomic_load(&pool.abandoned))
                outcome = JOB_INTERRUPTED;
        }
    }
    if (scratch) return_scratch(scratch);
    return outcome;
}

/* Meanwhile the worker ignores invitations, and the others steal its shares. */
static void stand_aside_if_crowded(Worker *self, int64_t from, int64_t until) {
    if (until - from < DISPLACED_NS) return;
    int64_t longer = self->aside ? 2 * self->aside : MIN_ASIDE_NS;
    self->aside = from - self->displaced_at > AGAIN_NS ? 0 : longer < MAX_ASIDE_NS ? longer : MAX_ASIDE_NS;
    if (self->aside) nanosleep(&(struct timespec){0, self->aside}, NULL);
    self->displaced_at = now_ns();
}

static void await_invitation(Worker *self) {
    int64_t now = now_ns(), deadline = now + SPIN_NS;
    for (unsigned turns = 0; atomic_load(&self->state) != INVITED;) {
        if (!spin(&turns)) continue;
        int64_t before = now;
        stand_aside_if_crowded(self, before, now = now_ns());
        if (now < deadline && !atomic_load(&pool.resting)) continue;
        pthread_mutex_lock(&self->mutex);
        atomic_store(&self->asleep, true);
        /* A woken worker spins again even if the job is over, because more calls are likely to follow. */
        if (atomic_load(&self->state) != INVITED) pthread_cond_wait(&self->invited, &self->mutex);
        atomic_store(&self->asleep, false);
        pthread_mutex_unlock(&self->mutex);
        now = now_ns(), deadline = now + SPIN_NS;
    }
}

static void *serve(void *argument) {
    Worker *self = argument;
    for (;;) {
        await_invitation(self);
        int invited = INVITED;
        if (!atomic_compare_exchange_strong(&self->state, &invited, WORKING)) continue;
        swap_float_mode(pool.float_mode);
        /* A worker with no memory for scratch leaves its share to the others. */
        work(pool.job, workers, pool.shares, (int)(self - workers), NULL);
        atomic_store(&self->state, IDLE);
    }
    return NULL;
}

/* Starts any missing workers. Returns how many of `wanted` threads exist, the caller included. */
static int start_workers(int wanted) {
    if (pool.started + 1 >= wanted) return wanted;
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous); /* signals belong to the interpreter's threads */
    while (pool.started + 1 < wanted) {
        Worker *worker = &workers[pool.started + 1];
        atomic_store(&worker->state, IDLE);
        atomic_store(&worker->asleep, false);
        pthread_mutex_init(&worker->mutex, NULL);
        pthread_cond_init(&worker->invited, NULL);
        pthread_t thread;
        if (pthread_create(&thread, NULL, serve, worker)) break;
        pthread_detach(thread);
        pool.started++;
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    return pool.started + 1;
}

static void invite(Worker *worker) {
    atomic_store(&worker->state, INVITED);
    if (!atomic_load(&worker->asleep)) return;
    pthread_mutex_lock(&worker->mutex);
    pthread_mutex_unlock(&worker->mutex);
    pthread_cond_signal(&worker->invited);
}

static void dismiss(Worker *worker) {
    int invited = INVITED;
    if (atomic_compare_exchange_strong(&worker->state, &invited, IDLE)) return;
    for (unsigned turns = 0; atomic_load(&worker->state) != IDLE;) spin(&turns);
}

static _Thread_local OpenMpParallel openmp;

OpenMpParallel threads_swap_openmp(OpenMpParallel parallel) {
    OpenMpParallel before = openmp;
    openmp = parallel;
    return before;
}

typedef struct {
    pthread_t caller;
    const Interrupt *interrupt;
    JobOutcome outcome;
    atomic_int joined;
} Team;

/* Each of OpenMP's threads runs this. Those beyond the job's shares have nothing to do. */
static void work_in_team(void *argument) {
    Team *team = argument;
    static _Thread_local int own; /* A thread keeps its share from launch to launch, and so its cache. */
    if (pthread_equal(pthread_self(), team->caller)) {
        team->outcome = work(pool.job, workers, pool.shares, 0, team->interrupt);
        if (team->outcome != JOB_DONE) atomic_store(&pool.abandoned, true);
    } else if (atomic_fetch_add(&team->joined, 1) + 1 < pool.shares) {
        if (!own) own = atomic_fetch_add(&pool.borrowed, 1) + 1;
        FloatMode before = swap_float_mode(pool.float_mode);
        work(pool.job, workers, pool.shares, 1 + (own - 1) % (pool.shares - 1), NULL);
        swap_float_mode(before);
    }
}

static JobOutcome run_beside(int other_callers, const Job *job, const Interrupt *interrupt) {
    int threads = job->threads < job->units ? job->threads : (int)job->units;
    if (threads > MAX_THREADS) threads = MAX_THREADS;
    /* The pool has grown to the largest thread limit in use, which stands for the number of cores. */
    int cores = threads > pool.started ? threads : pool.started + 1;
    if (threads > cores - other_callers) threads = cores - other_callers;
    if (threads <= 1 || atomic_exchange(&pool.busy, true)) {
        Worker whole;
        atomic_init(&whole.next, 0);
        whole.end = job->units;
        return work(job, &whole, 1, 0, interrupt);
    }
    bool borrows = openmp && !pool.forked;
    if (!borrows) threads = start_workers(threads);
    pool.job = job;
    pool.shares = threads;
    pool.float_mode = float_mode();
    atomic_store_explicit(&pool.abandoned, false, memory_order_relaxed);
    for (int64_t i = 0, begin = 0; i < threads; i++) {
        atomic_store_explicit(&workers[i].next, begin, memory_order_relaxed);
        begin += job->units / threads + (i < job->units % threads);
        workers[i].end = begin;
    }
    JobOutcome outcome;
    if (borrows) {
        Team team = {pthread_self(), interrupt, JOB_DONE, 0};
        openmp(work_in_team, &team, 0, 0); /* A team of another size would end some of its threads. */
        outcome = team.outcome;
    } else {
        for (int i = 1; i < threads; i++) invite(&workers[i]);
        outcome = work(job, workers, threads, 0, interrupt);
        if (outcome != JOB_DONE) atomic_store(&pool.abandoned, true);
        for (int i = 1; i < threads && i <= pool.started; i++) dismiss(&workers[i]);
    }
    atomic_store(&pool.busy, false);
    return outcome;
}

JobOutcome threads_run(const Job *job, const Interrupt *interrupt) {
    JobOutcome outcome = run_beside(atomic_fetch_add_explicit(&pool.callers, 1, memory_order_relaxed), job, interrupt);
    /* A child that was forked within the launch has started counting from 0. */
    if (atomic_fetch_sub_explicit(&pool.callers, 1, memory_order_relaxed) <= 0) atomic_fetch_add(&pool.callers, 1);
    return outcome;
}

int threads_started(void) { return pool.started; }

void threads_rest(void) {
    if (atomic_exchange(&pool.busy, true)) return;
    atomic_store(&pool.resting, true);
    unsigned turns = 0;
    for (int i = 1; i <= pool.started; i++)
        while (!atomic_load(&workers[i].asleep)) spin(&turns);
    atomic_store(&pool.resting, false);
    atomic_store(&pool.busy, false);
}

/* A forked child has none of the workers; it starts its own on first use. */
static void forget_workers(void) {
    pool.forked = true;
    atomic_store(&pool.started, 0);
    atomic_store(&pool.callers, 0);
    atomic_store(&pool.resting, false);
    atomic_store(&pool.busy, false);
}

int threads_init(void) {
    int error = pthread_key_create(&scratch_key, free);
    return error ? error : pthread_atfork(NULL, NULL, forget_workers);
}
