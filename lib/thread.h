#pragma once

#include <pthread.h>

/* The thread gets no signals, which would interrupt the kernel's verifier, and no heap of its own.
 */
int thread_start(pthread_t *thread, void *(*run)(void *context), void *context);
