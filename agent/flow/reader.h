/*
 * GET /v1/flows takes the CLI's ranges and filters as its query, and streams one object a line:
 *
 *	{"term": ...}				first, about a name in the filter: see name_check.h
 *	{"flow": ...}, {"lost_events": ...}	in order of time
 *	{"time": ...}				while following: nothing older is to come
 *	{"notice": "..."}			for the person who asked
 *	{"end": true}				last, unless the answer was cut short
 */
#pragma once

#include "agent/flow/collector.h"

struct readers {
	struct collector *collector;
	struct reconciler *reconciler;
	struct reader *list; /* the one that was served least recently is first */
	uint64_t lost;	     /* records that left the history before a reader got to them */
};

/* Fills a zeroed struct and adds the route. Readers end with the API. Logs its failures. */
int readers_init(struct readers *readers, struct collector *collector);

/* Tells the readers that there may be new records, or that time has passed. */
void readers_wake(struct readers *readers);
