// Running a program, on the calling thread and on any helper threads that are free.
//
// A stage is a run of operations that may overlap. Its tasks are divided into one home range for each thread,
// so that a core meets the same weights at every step. A thread does its own range and then steals from the
// others, so a slow or absent thread holds nobody up. It claims a task only once the earlier stages are done:
// a thread that loses its core while it waits is holding nothing.
#include <stdatomic.h>

#include "kernels.h"
#include "system.h"

enum {
    POSTS = 64,        // calls that can get help at once
    MOST_THREADS = 64, // in one call
    SPINS = 400,       // after about ten microseconds, a waiting thread offers its core to others
    IDLE_SPINS = 3000, // and after about a millisecond without work, a helper sleeps
};

static const Kernel *const KERNELS[] = {
    [EMBED] = &embed_kernel,
    [NORM] = &norm_kernel,
    [LINEAR] = &linear_kernel,
    [SUM_BLOCKS] = &sum_blocks_kernel,
    [STORE_KV] = &store_kv_kernel,
    [ATTENTION] = &attention_kernel,
    [ALL_LOGITS] = &all_logits_kernel,
    [SCAN_VOCABULARY] = &scan_kernel,
    [MERGE_TOP_K] = &merge_kernel,
    [SCREEN_VOCABULARY] = &screen_kernel,
    [RESCORE] = &rescore_kernel,
    [ROTATE] = &rotate_kernel,
    [LIST_NONZEROS] = &nonzeros_kernel,
    [ESTIMATE_VOCABULARY] = &estimate_kernel,
    [COMPUTE_CANDIDATES] = &candidates_kernel,
    [REFINE_SUMS] = &refine_kernel,
    [ADD_UP_SUMS] = &add_up_kernel,
};

// Tasks are numbered through the whole program, so a home's next task only rises.
typedef struct {
    _Alignas(64) _Atomic int64_t next;
    _Atomic bool has_thread;
} Home;

typedef struct {
    const Operation *operations;
    int64_t count;
    const Call *call;
    int64_t threads;
    _Alignas(64) _Atomic int64_t done;
    Home homes[MOST_THREADS];
} Job;

// Where a caller asks for help. Its job must outlive the helpers that are looking at it.
typedef struct {
    _Alignas(64) _Atomic bool is_held;
    Job *_Atomic job;
    _Atomic int64_t vacancies, visitors;
} Post;

static Post posts[POSTS];
static _Atomic int64_t posts_used, helpers_wanted, helpers_awake;
static Semaphore wake_ups = NEW_SEMAPHORE;

static void relax(int64_t attempts) {
    if (attempts > SPINS)
        give_way();
    pause_briefly();
}

static int64_t tasks_done(Job *job) { return atomic_load_explicit(&job->done, memory_order_acquire); }

static void wait_for_tasks(Job *job, int64_t count) {
    for (int64_t attempts = 0; tasks_done(job) < count; attempts++)
        relax(attempts);
}

static int64_t count_of(const Job *job, const Operation *operation) {
    return KERNELS[operation->kind]->count(operation->arguments, job->call);
}

// Runs the unclaimed tasks in one thread's part of a stage, which starts with this operation.
static void drain(Job *job, const Operation *operation, Range stage, int64_t owner, int64_t thread) {
    const int64_t start = stage.start + divide_up(length_of(stage) * owner, job->threads),
                  stop = stage.start + divide_up(length_of(stage) * (owner + 1), job->threads);
    _Atomic int64_t *next = &job->homes[owner].next;
    Range tasks = {stage.start, stage.start}; // of `operation`, once the first has been claimed
    int64_t finished = 0;
    operation--;
    for (int64_t seen = start < stop ? *next : stop; seen < stop;) {
        const int64_t task = most(seen, start);
        if (!atomic_compare_exchange_weak(next, &seen, task + 1))
            continue;
        while (task >= tasks.stop)
            tasks = (Range){tasks.stop, tasks.stop + count_of(job, ++operation)};
        KERNELS[operation->kind]->run(operation->arguments, job->call, task - tasks.start, thread);
        finished++, seen = task + 1;
    }
    if (finished)
        job->done += finished;
}

// Returns the number of tasks in the job, once all of them are claimed.
static int64_t work(Job *job, int64_t thread) {
    const Operation *end = job->operations + job->count;
    Range stage = {0, 0};
    for (const Operation *first = job->operations, *next = first; first < end; first = next) {
        stage.start = stage.stop;
        do
            stage.stop += count_of(job, next++);
        while (next < end && !next->waits);
        wait_for_tasks(job, stage.start);
        for (int64_t i = 0; i < job->threads && tasks_done(job) < stage.stop; i++)
            drain(job, first, stage, (thread + i) % job->threads, thread);
    }
    return stage.stop;
}

static Post *ask_for_help(Job *job) {
    for (int64_t index = 0; job->threads > 1 && index < POSTS; index++) {
        Post *post = &posts[index];
        if (atomic_exchange(&post->is_held, true))
            continue;
        for (int64_t used = posts_used; used <= index;)
            atomic_compare_exchange_weak(&posts_used, &used, index + 1);
        post->job = job;
        post->vacancies = job->threads - 1;
        const int64_t wanted = helpers_wanted += job->threads - 1;
        for (int64_t awake = helpers_awake; awake < wanted;)
            if (atomic_compare_exchange_weak(&helpers_awake, &awake, awake + 1))
                post_semaphore(&wake_ups), awake++;
        return post;
    }
    return NULL;
}

void run_program(const Operation *operations, int64_t count, const Call *call) {
    Job job = {.operations = operations, .count = count, .call = call};
    job.threads = least(call->threads, MOST_THREADS);
    Post *post = ask_for_help(&job);
    const int64_t tasks = work(&job, 0);
    if (!post)
        return;
    post->vacancies = 0;
    post->job = NULL;
    wait_for_tasks(&job, tasks);
    for (int64_t attempts = 0; post->visitors; attempts++)
        relax(attempts);
    helpers_wanted -= job.threads - 1;
    post->is_held = false;
}

// Joins a post's job, in the home that this helper had last time if that is free. Returns the home, or 0.
static int64_t help_at(Post *post, int64_t last_home) {
    int64_t home = 0;
    post->visitors++;
    Job *job = post->job;
    for (int64_t i = 0; job && !home && i < job->threads - 1; i++) {
        const int64_t choice = 1 + (last_home - 1 + i) % (job->threads - 1);
        home = atomic_exchange(&job->homes[choice].has_thread, true) ? 0 : choice;
    }
    if (home) {
        post->vacancies--;
        work(job, home);
    }
    post->visitors--;
    return home;
}

void help_forever(void) {
    for (int64_t last_home = 1, last_post = 0;; helpers_awake--) {
        wait_for_semaphore(&wake_ups);
        for (int64_t idle = 0; idle < IDLE_SPINS; relax(idle++))
            // A helper that is not needed only reads, so it takes no cache line from those that work.
            for (int64_t i = 0, count = posts_used; i < count; i++) {
                const int64_t index = (last_post + i) % count;
                const int64_t home = posts[index].vacancies > 0 ? help_at(&posts[index], last_home) : 0;
                if (home) {
                    last_home = home, last_post = index, idle = 0;
                    break;
                }
            }
    }
}

void forget_helpers(void) {
    memset(posts, 0, sizeof posts);
    posts_used = helpers_wanted = helpers_awake = 0;
    wake_ups = (Semaphore)NEW_SEMAPHORE;
}
