/*
 * Decides when the feeds' changes go to the agents. Writing to a thousand of them takes tens of
 * milliseconds, in which the relay reads nothing. So each round of writes is followed by a pause to
 * catch up with the API server, and whatever has come by then shares the next round.
 */
#pragma once

#include <event2/event.h>
#include <stdint.h>

struct feed;

struct pacer {
	struct feed *feeds; /* one for each kind */
	struct event *timer;
	enum {
		PACER_IDLE,
		PACER_WRITING,
		PACER_READING
	} state;
	uint64_t paused_ms;  /* when the pause began */
	uint64_t changed_ms; /* when the latest change came */
};

int pacer_open(struct pacer *pacer, struct event_base *base, struct feed *feeds);
void pacer_close(struct pacer *pacer);

/* A lone change is sent at once. */
void pacer_note_change(struct pacer *pacer);
