#pragma once

#include <pthread.h>

/*
 * Starts a thread that shares the main heap and blocks all signals. The event loop handles those,
 * and one that reached this thread would interrupt the BPF verifier.
 */
int thread_start(pthread_t *thread, void *(*run)(void *context), void *context);
