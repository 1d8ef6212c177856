// Running a program, on the calling thread and on any helper threads that are free.
//
// The tasks of all the operations are numbered in order, and each thread takes the next number. So no work
// is set aside for a thread that is late or has no core, and a call never waits for a helper to arrive.
#include <stdatomic.h>

#include "kernels.h"

#ifdef _WIN32
__declspec(dllimport) int __stdcall SwitchToThread(void);
#define give_way SwitchToThread
#else
#include <sched.h>
#define give_way sched_yield
#endif

enum {
    POSTS = 16,        // calls that can get help at once
    SPINS = 400,       // after about ten microseconds, a waiting thread offers its core to others
    IDLE_SPINS = 3000, // and after about a millisecond without work, a helper leaves
};

static const Kernel *const KERNELS[] = {
    [EMBED] = &embed_kernel,           [NORM] = &norm_kernel,
    [LINEAR] = &linear_kernel,         [SUM_BLOCKS] = &sum_blocks_kernel,
    [STORE_KV] = &store_kv_kernel,     [ATTENTION] = &attention_kernel,
    [ALL_LOGITS] = &all_logits_kernel, [SCAN_VOCABULARY] = &scan_kernel,
    [MERGE_TOP_K] = &merge_kernel,     [SCREEN_VOCABULARY] = &screen_kernel,
    [RESCORE] = &rescore_kernel,       [ROTATE] = &rotate_kernel,
};

typedef struct {
    const Operation *operations;
    int64_t count;
    const Call *call;
    _Atomic int64_t threads;
    _Alignas(64) _Atomic int64_t taken;
    _Alignas(64) _Atomic int64_t done;
} Job;

// Where a caller asks for help. Its job must outlive the helpers that are looking at it.
typedef struct {
    _Alignas(64) _Atomic bool is_held;
    Job *_Atomic job;
    _Atomic int64_t visitors;
} Post;

static Post posts[POSTS];

static void relax(int64_t attempts) {
    if (attempts > SPINS)
        give_way();
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

static void wait_for_tasks(Job *job, int64_t count) {
    for (int64_t attempts = 0; atomic_load_explicit(&job->done, memory_order_acquire) < count; attempts++)
        relax(attempts);
}

// Returns the number of tasks in the job, once all of them are taken.
static int64_t work(Job *job, int64_t thread) {
    int64_t task = job->taken++, first = 0, needed = 0;
    for (const Operation *operation = job->operations; operation < job->operations + job->count;
         operation++) {
        const Kernel *kernel = KERNELS[operation->kind];
        const int64_t stop = first + kernel->count(operation->arguments, job->call);
        needed = operation->waits ? first : needed;
        for (; task < stop; task = job->taken++) {
            wait_for_tasks(job, needed);
            kernel->run(operation->arguments, job->call, task - first, thread);
            job->done++;
        }
        first = stop;
    }
    return first;
}

static Post *ask_for_help(Job *job) {
    for (Post *post = posts; job->call->threads > 1 && post < posts + POSTS; post++)
        if (!atomic_exchange(&post->is_held, true)) {
            post->job = job;
            return post;
        }
    return NULL;
}

void run_program(const Operation *operations, int64_t count, const Call *call) {
    Job job = {operations, count, call, 1, 0, 0};
    Post *post = ask_for_help(&job);
    const int64_t tasks = work(&job, 0);
    if (!post)
        return;
    post->job = NULL;
    wait_for_tasks(&job, tasks);
    for (int64_t attempts = 0; post->visitors; attempts++)
        relax(attempts);
    post->is_held = false;
}

static bool help_at(Post *post) {
    post->visitors++;
    Job *job = post->job;
    const int64_t thread = job ? job->threads++ : 0;
    const bool is_wanted = job && thread < job->call->threads;
    if (is_wanted)
        work(job, thread);
    post->visitors--;
    return is_wanted;
}

void help_others(void) {
    for (int64_t idle = 0; idle < IDLE_SPINS; relax(idle++))
        for (Post *post = posts; post < posts + POSTS; post++)
            if (post->job && help_at(post))
                idle = 0;
}

void forget_others(void) { memset(posts, 0, sizeof posts); }
