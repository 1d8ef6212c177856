// What the thread pool needs from the operating system and the processor: ways to wait.
#pragma once

#include "vector.h"

#ifdef _WIN32
// Declared here because <windows.h> has names, such as INT8, that clash with ours.
__declspec(dllimport) int __stdcall SwitchToThread(void);
__declspec(dllimport) void __stdcall AcquireSRWLockExclusive(void **lock);
__declspec(dllimport) void __stdcall ReleaseSRWLockExclusive(void **lock);
__declspec(dllimport) void __stdcall WakeConditionVariable(void **condition);
__declspec(dllimport) int __stdcall
SleepConditionVariableSRW(void **condition, void **lock, unsigned long milliseconds, unsigned long flags);
typedef void *Mutex, *Condition;
#define NEW_SEMAPHORE {NULL, NULL, 0}
#define give_way SwitchToThread
#define lock_mutex AcquireSRWLockExclusive
#define unlock_mutex ReleaseSRWLockExclusive
#define signal_condition WakeConditionVariable
#define wait_for_condition(condition, mutex) SleepConditionVariableSRW(condition, mutex, UINT32_MAX, 0)
#else
#include <pthread.h>
#include <sched.h>
typedef pthread_mutex_t Mutex;
typedef pthread_cond_t Condition;
#define NEW_SEMAPHORE {PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER, 0}
#define give_way sched_yield
#define lock_mutex pthread_mutex_lock
#define unlock_mutex pthread_mutex_unlock
#define signal_condition pthread_cond_signal
#define wait_for_condition pthread_cond_wait
#endif

// macOS has no unnamed POSIX semaphores.
typedef struct {
    Mutex mutex;
    Condition is_posted;
    int64_t count;
} Semaphore;

INLINE void post_semaphore(Semaphore *semaphore) {
    lock_mutex(&semaphore->mutex);
    semaphore->count++;
    unlock_mutex(&semaphore->mutex);
    signal_condition(&semaphore->is_posted);
}

INLINE void wait_for_semaphore(Semaphore *semaphore) {
    lock_mutex(&semaphore->mutex);
    while (semaphore->count == 0)
        wait_for_condition(&semaphore->is_posted, &semaphore->mutex);
    semaphore->count--;
    unlock_mutex(&semaphore->mutex);
}

INLINE void pause_briefly(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}
