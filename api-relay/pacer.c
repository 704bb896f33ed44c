#include "api-relay/pacer.h"

#include <errno.h>

#include "api-relay/watchers.h"
#include "lib/base/timer.h"

/* The pause lasts longer than its minimum only while changes keep coming. */
#define PAUSE_MIN_MS 4
#define PAUSE_MAX_MS 40

static bool flush_feeds(struct feed *feeds)
{
	bool flushed = false;

	for (struct feed *feed = feeds; feed < feeds + KUBE_KIND_COUNT; feed++) {
		if (feed->flushed_change < feed->cache.next) {
			watchers_flush(feed, false);
			flushed = true;
		}
	}
	return flushed;
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	struct pacer *pacer = context;
	uint64_t now = monotonic_ms();

	/* Otherwise libevent would count the delays from before the writes. */
	event_base_update_cache_time(event_get_base(pacer->timer));
	if (pacer->state == PACER_WRITING) {
		pacer->state = PACER_READING;
		pacer->paused_ms = now;
		timer_arm(pacer->timer, PAUSE_MIN_MS);
	} else if (pacer->state == PACER_READING && now - pacer->changed_ms <= 1 &&
		   now - pacer->paused_ms < PAUSE_MAX_MS) {
		timer_arm(pacer->timer, 1);
	} else if (flush_feeds(pacer->feeds)) {
		/* The loop's next turn writes to the sockets, and runs its timers after that. */
		pacer->state = PACER_WRITING;
		timer_arm(pacer->timer, 0);
	} else {
		pacer->state = PACER_IDLE;
	}
}

void pacer_note_change(struct pacer *pacer)
{
	pacer->changed_ms = monotonic_ms();
	if (!evtimer_pending(pacer->timer, NULL))
		timer_arm(pacer->timer, 0);
}

int pacer_open(struct pacer *pacer, struct event_base *base, struct feed *feeds)
{
	*pacer = (struct pacer){ .feeds = feeds, .timer = evtimer_new(base, on_timer, pacer) };
	return pacer->timer ? 0 : -ENOMEM;
}

void pacer_close(struct pacer *pacer)
{
	timer_free(pacer->timer);
}
