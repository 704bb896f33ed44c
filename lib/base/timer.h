/* Conveniences for libevent's timers. */
#pragma once

#include <event2/event.h>
#include <stdint.h>

/* Sets the timer to fire after delay_ms, in place of any earlier setting. */
static inline void timer_arm(struct event *timer, uint64_t delay_ms)
{
	struct timeval delay = { (time_t)(delay_ms / 1000), (int)(delay_ms % 1000) * 1000 };

	evtimer_add(timer, &delay);
}

/* As event_free(), but accepts NULL. */
static inline void timer_free(struct event *timer)
{
	if (timer)
		event_free(timer);
}
