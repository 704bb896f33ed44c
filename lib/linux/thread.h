#pragma once

#include <pthread.h>

/* It gets no heap of its own, and no signals: those are the loop's, and interrupt the verifier. */
int thread_start(pthread_t *thread, void *(*run)(void *context), void *context);
