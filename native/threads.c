/* The thread pool. Each thread owns one share of a job's units, so it touches the same memory from call to
 * call; a thread that finishes early steals chunks from the shares after its own. The caller works too, and never
 * waits for a worker that has not woken yet. Workers take the caller's floating-point mode for each job, so a result
 * does not depend on which thread computed it.
 *
 * In a server there are often more busy threads than cores. A worker then adds no work done, and the caller waits
 * for each chunk that the worker is preempted in. So callers divide the cores among them, each with a team of
 * workers, and a worker that keeps losing its core to other processes stands aside for a while. */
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
/* A thief gives up after this many empty shares in a row. A share has about as many chunks, so more thieves
 * could not help with it. */
#define MOST_MISSES 8
/* Waking a thread takes a system call. So a thread wakes only this many, and each of those wakes more. */
#define FAN_OUT 4
/* Shared fields are two cache lines apart, because processors prefetch lines in pairs. */
#define OWN_LINES _Alignas(128)

enum { IDLE, INVITED, WORKING };

/* A set of workers has a bit for each. */
#define SET_WORDS (MAX_THREADS / 64)
#define BIT(worker) (1ULL << (worker) % 64)
#define ONE_CALLER (1LL << 32)

typedef struct {
    OWN_LINES _Atomic int64_t next;
    int64_t end;
} Share;

/* The threads of one launch. It lives on the caller's stack, so no worker may touch it once it is dismissed. */
typedef struct {
    OWN_LINES const Job *job;
    Share *shares;
    int share_count;
    FloatMode float_mode; /* the caller's */
    atomic_bool abandoned;
    OWN_LINES const Interrupt *interrupt; /* Only the caller uses the rest, but for OpenMP's threads. */
    int owned;                            /* shares that have a thread */
    int usable;                           /* Only the workers below this number may join. */
    uint64_t members[SET_WORDS];
    pthread_t caller;
    JobOutcome outcome;
    atomic_int joined;
} Team;

typedef struct {
    OWN_LINES atomic_int state;
    int share;
    Team *team;
    pthread_mutex_t mutex;
    pthread_cond_t woken;
    int64_t displaced_at, aside; /* when it last lost its core, and how long it then stood aside */
} Worker;

static Worker workers[MAX_THREADS];
static struct {
    OWN_LINES _Atomic int64_t demand; /* ONE_CALLER for each thread in threads_run, plus the threads that they want */
    _Atomic uint64_t unclaimed[SET_WORDS];
    _Atomic uint64_t asleep[SET_WORDS];
    atomic_int started;
    atomic_bool starting;
    OWN_LINES _Atomic uint64_t to_wake[SET_WORDS];
    atomic_int resting;
    atomic_int borrowed; /* OpenMP's threads that have worked for us */
    int forks;           /* that lie between the first process and this one */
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

static int smaller(int a, int b) { return a < b ? a : b; }

static int larger(int a, int b) { return a > b ? a : b; }

static void wake_some(void) {
    for (int word = 0, woken = 0; word < SET_WORDS; word++) {
        for (uint64_t waiting; woken < FAN_OUT && (waiting = atomic_load(&pool.to_wake[word]));) {
            int number = 64 * word + __builtin_ctzll(waiting);
            if (!(atomic_fetch_and(&pool.to_wake[word], ~BIT(number)) & BIT(number))) continue;
            /* Once it has let go of the mutex, it is waiting and cannot miss the signal. */
            pthread_mutex_lock(&workers[number].mutex);
            pthread_mutex_unlock(&workers[number].mutex);
            pthread_cond_signal(&workers[number].woken);
            woken++;
        }
    }
}

/* Takes the lowest unclaimed workers, so that each gets the same share in the next launch. */
static uint64_t claim(int word, int usable, int wanted) {
    uint64_t allowed = usable >= 64 ? ~0ULL : BIT(usable) - 1, unclaimed = atomic_load(&pool.unclaimed[word]), taken;
    do {
        uint64_t left = unclaimed & allowed;
        for (int i = 0; i < wanted && left; i++) left &= left - 1;
        taken = (unclaimed & allowed) ^ left;
    } while (taken && !atomic_compare_exchange_weak(&pool.unclaimed[word], &unclaimed, unclaimed ^ taken));
    return taken;
}

/* Invites a worker for each share that has none, as far as other teams have left any. */
static void recruit(Team *team) {
    for (int word = 0; 64 * word < team->usable && team->owned < team->share_count; word++) {
        uint64_t taken = claim(word, team->usable - 64 * word, team->share_count - team->owned);
        if (!taken) continue;
        team->members[word] |= taken;
        for (uint64_t left = taken; left; left &= left - 1) {
            Worker *worker = &workers[64 * word + __builtin_ctzll(left)];
            worker->team = team, worker->share = team->owned++;
            atomic_store_explicit(&worker->state, INVITED, memory_order_release);
        }
        /* A worker that adds itself to the sleepers after this sees its invitation. */
        uint64_t sleepers = atomic_fetch_and(&pool.asleep[word], ~taken) & taken;
        if (sleepers) atomic_fetch_or(&pool.to_wake[word], sleepers);
    }
    wake_some();
}

static void dismiss(Team *team) {
    for (int word = 0; word < SET_WORDS; word++) {
        for (uint64_t left = team->members[word]; left; left &= left - 1) {
            atomic_int *state = &workers[64 * word + __builtin_ctzll(left)].state;
            int seen = atomic_load(state);
            if (seen == INVITED && atomic_compare_exchange_strong(state, &seen, IDLE)) continue;
            for (unsigned turns = 0; seen != IDLE; seen = atomic_load(state)) spin(&turns);
        }
        if (team->members[word]) atomic_fetch_or(&pool.unclaimed[word], team->members[word]);
    }
}

void run_units(const Job *job, void **arrays, int64_t begin, int64_t end) {
    FloatMode before = job->flushes ? swap_float_mode(float_mode() | FLUSH_SUBNORMALS) : 0;
    job->function(arrays, job->parameters, begin * job->grain, end * job->grain);
    if (job->flushes) swap_float_mode(before);
}

/* The caller's work between two chunks. Another team may have released its workers meanwhile. */
static bool caller_is_interrupted(Team *team) {
    if (team->owned < team->share_count) recruit(team);
    return team->interrupt && team->interrupt->requested(team->interrupt->context);
}

/* Works through the shares from `own` on. Share 0 is the caller's, who alone visits them all. */
static JobOutcome work(Team *team, int own) {
    const Job *job = team->job;
    void *arrays[MAX_ARRAYS + 1];
    memcpy(arrays, job->arrays, job->array_count * sizeof(void *));
    Scratch *scratch = NULL;
    if (job->scratch && !(scratch = borrow_scratch(job->scratch))) return JOB_OUT_OF_MEMORY;
    arrays[job->array_count] = scratch ? scratch->bytes : NULL;

    bool stops = false;
    for (int i = 0, misses = 0; i < team->share_count && !stops && (!own || misses++ < MOST_MISSES); i++) {
        Share *share = &team->shares[(own + i) % team->share_count];
        /* A thief looks first, because that does not take the cache line from its owner. */
        if (i && atomic_load_explicit(&share->next, memory_order_relaxed) >= share->end) continue;
        for (int64_t end = 0; end < share->end && !stops; misses = 0) {
            int64_t begin = atomic_fetch_add_explicit(&share->next, job->chunk, memory_order_relaxed);
            if (begin >= share->end) break;
            end = share->end - begin > job->chunk ? begin + job->chunk : share->end;
            run_units(job, arrays, begin, end);
            stops = own ? atomic_load(&team->abandoned) : caller_is_interrupted(team);
        }
    }
    if (scratch) return_scratch(scratch);
    return stops ? JOB_INTERRUPTED : JOB_DONE;
}

static void lead(Team *team) {
    team->outcome = work(team, 0);
    if (team->outcome != JOB_DONE) atomic_store(&team->abandoned, true);
}

/* Meanwhile the worker ignores invitations, and the others steal its shares. */
static void stand_aside_if_crowded(Worker *self, int64_t from, int64_t until) {
    if (until - from < DISPLACED_NS) return;
    int64_t longer = self->aside ? 2 * self->aside : MIN_ASIDE_NS;
    self->aside = from - self->displaced_at > AGAIN_NS ? 0 : longer < MAX_ASIDE_NS ? longer : MAX_ASIDE_NS;
    if (self->aside) nanosleep(&(struct timespec){0, self->aside}, NULL);
    self->displaced_at = now_ns();
}

static void sleep_unless_invited(Worker *self) {
    int number = (int)(self - workers);
    pthread_mutex_lock(&self->mutex);
    atomic_fetch_or(&pool.asleep[number / 64], BIT(number));
    if (atomic_load(&self->state) != INVITED) pthread_cond_wait(&self->woken, &self->mutex);
    atomic_fetch_and(&pool.asleep[number / 64], ~BIT(number));
    pthread_mutex_unlock(&self->mutex);
    wake_some();
}

static void await_invitation(Worker *self) {
    int64_t now = now_ns(), deadline = now + SPIN_NS;
    for (unsigned turns = 0; atomic_load(&self->state) != INVITED;) {
        if (!spin(&turns)) continue;
        int64_t before = now;
        stand_aside_if_crowded(self, before, now = now_ns());
        if (now < deadline && !atomic_load(&pool.resting)) continue;
        sleep_unless_invited(self);
        /* A woken worker spins again even if the job is over, because more calls are likely to follow. */
        now = now_ns(), deadline = now + SPIN_NS;
    }
}

static void *serve(void *argument) {
    Worker *self = argument;
    for (;;) {
        await_invitation(self);
        int invited = INVITED;
        if (!atomic_compare_exchange_strong(&self->state, &invited, WORKING)) continue;
        swap_float_mode(self->team->float_mode);
        /* A worker with no memory for scratch leaves its share to the others. */
        work(self->team, self->share);
        atomic_store(&self->state, IDLE); /* A full barrier also drains a user's kernel's streaming stores. */
    }
    return NULL;
}

static void start_workers(int wanted) {
    if (pool.started >= wanted || atomic_exchange(&pool.starting, true)) return;
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous); /* signals belong to the interpreter's threads */
    for (int number = pool.started; number < wanted; number = ++pool.started) {
        Worker *worker = &workers[number];
        atomic_store(&worker->state, IDLE);
        pthread_mutex_init(&worker->mutex, NULL);
        pthread_cond_init(&worker->woken, NULL);
        pthread_t thread;
        if (pthread_create(&thread, NULL, serve, worker)) break;
        pthread_detach(thread);
        atomic_fetch_or(&pool.unclaimed[number / 64], BIT(number));
    }
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    atomic_store(&pool.starting, false);
}

static _Thread_local OpenMpParallel openmp;

OpenMpParallel threads_swap_openmp(OpenMpParallel parallel) {
    OpenMpParallel before = openmp;
    openmp = parallel;
    return before;
}

/* Each of OpenMP's threads runs this. Those beyond the job's shares have nothing to do. */
static void work_in_openmp(void *argument) {
    Team *team = argument;
    static _Thread_local int own; /* A thread keeps its share from launch to launch, and so its cache. */
    if (pthread_equal(pthread_self(), team->caller)) {
        lead(team);
    } else if (atomic_fetch_add(&team->joined, 1) + 1 < team->share_count) {
        if (!own) own = atomic_fetch_add(&pool.borrowed, 1) + 1;
        FloatMode before = swap_float_mode(team->float_mode);
        work(team, 1 + (own - 1) % (team->share_count - 1));
        swap_float_mode(before);
    }
}

/* Runs the job in `count` shares, with the help of workers whose numbers are below `usable`. */
static JobOutcome run_shared(const Job *job, const Interrupt *interrupt, int count, int usable) {
    Share shares[count];
    for (int64_t i = 0, begin = 0, each = job->units / count, rest = job->units % count; i < count; i++) {
        atomic_init(&shares[i].next, begin);
        shares[i].end = begin += each + (i < rest);
    }
    int forks = pool.forks;
    Team team = {job, shares, count, float_mode(), .interrupt = interrupt, .owned = 1, .usable = usable};
    if (count == 1) return work(&team, 0);
    if (openmp && !forks) { /* OpenMP hangs in a forked child. */
        team.owned = count, team.caller = pthread_self();
        openmp(work_in_openmp, &team, 0, 0); /* A team of another size would end some of its threads. */
        return team.outcome;
    }
    start_workers(usable);
    recruit(&team);
    lead(&team);
    if (forks == pool.forks) dismiss(&team);
    return team.outcome;
}

JobOutcome threads_run(const Job *job, const Interrupt *interrupt) {
    int wanted = larger(1, smaller(MAX_THREADS, job->threads < job->units ? job->threads : (int)job->units));
    int forks = pool.forks;
    int64_t others = atomic_fetch_add_explicit(&pool.demand, ONE_CALLER + wanted, memory_order_relaxed);
    /* The pool has grown to the largest thread limit in use, which stands for the number of cores. A caller gets an
     * equal part of them, or all that the others do not want. */
    int cores = larger(wanted, pool.started + 1), callers = (int)(others / ONE_CALLER) + 1;
    int part = larger((cores + callers - 1) / callers, cores - (int)(others % ONE_CALLER)), usable = cores - callers;
    JobOutcome outcome = run_shared(job, interrupt, usable > 0 ? smaller(wanted, part) : 1, usable);
    /* A child that was forked within the launch has started counting from 0. */
    if (forks == pool.forks) atomic_fetch_sub_explicit(&pool.demand, ONE_CALLER + wanted, memory_order_relaxed);
    return outcome;
}

int threads_started(void) { return pool.started; }

void threads_rest(void) {
    atomic_fetch_add(&pool.resting, 1);
    unsigned turns = 0;
    for (int number = 0; number < pool.started; number++)
        while (!(atomic_load(&pool.asleep[number / 64]) & BIT(number)) && !atomic_load(&pool.demand))
            wake_some(), spin(&turns); /* One that was left to wake is not among the sleepers. */
    atomic_fetch_sub(&pool.resting, 1);
}

/* A forked child has none of the workers; it starts its own on first use. */
static void forget_workers(void) {
    int forks = pool.forks;
    memset(&pool, 0, sizeof pool);
    pool.forks = forks + 1;
}

int threads_init(void) {
    int error = pthread_key_create(&scratch_key, free);
    return error ? error : pthread_atfork(NULL, NULL, forget_workers);
}
