/*
 * The order of the supervisors on a node. They share one lock file. Each locks the byte whose
 * offset is the time at which it joined, and so can see whether an older or a newer one exists.
 * The one whose agent runs also holds byte 0. The kernel releases a process's locks when it dies.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <sys/types.h>

struct queue {
	const char *run_dir;
	int fd;
	/* The file as it was first opened. If it is removed, an older supervisor may still use it.
	 */
	int first_fd;
	off_t place; /* 0 unless it has joined */
	bool has_turn;
	uint64_t settled_ms; /* before this, others may not have found a new file yet */
};

/* These two return 0 or a negative errno, and do not log. */
int queue_open(struct queue *queue, const char *run_dir);
int queue_join(struct queue *queue);

void queue_leave(struct queue *queue);

/* Until it has joined, every other supervisor is older. */
bool queue_has_older(const struct queue *queue);
bool queue_has_newer(const struct queue *queue);

/* Succeeds for the newest, once the last agent has stopped. */
bool queue_take_turn(struct queue *queue);
void queue_end_turn(struct queue *queue);

/* Takes the same locks on a new file, if the old one has been removed. Call it twice a second. */
void queue_repair(struct queue *queue);
