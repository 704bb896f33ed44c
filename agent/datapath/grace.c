/*
 * BPF programs run inside an RCU read section, and a global membarrier waits for an RCU grace
 * period. That blocks for 5 to 16 ms, so each wait has a short-lived thread.
 */
#include "agent/datapath/grace.h"

#include <errno.h>
#include <event2/event.h>
#include <linux/membarrier.h>
#include <sys/eventfd.h>
#include <sys/syscall.h>

#include "agent/datapath/datapath.h"
#include "lib/linux/thread.h"

/* Without the barrier, which nohz_full kernels refuse: far longer than any program runs. */
#define FALLBACK_MS 20

struct grace {
	struct datapath *datapath;
	struct reconciler *reconciler;
	struct event *ended;
	int ended_fd;
	pthread_t thread;
	bool has_thread;

	/* Periods are numbered from 1, and run one at a time. */
	uint64_t wanted, started, passed;
};

static void *wait_for_packets(void *context)
{
	const struct grace *grace = context;

	if (syscall(SYS_membarrier, MEMBARRIER_CMD_GLOBAL, 0, 0) < 0)
		usleep(FALLBACK_MS * 1000);
	eventfd_write(grace->ended_fd, 1);
	return NULL;
}

static void start_period(struct grace *grace)
{
	struct timeval fallback = { .tv_usec = FALLBACK_MS * 1000 };

	grace->started++;
	grace->has_thread = thread_start(&grace->thread, wait_for_packets, grace) == 0;

	/* libevent would count the timeout from the start of this turn. */
	event_base_update_cache_time(event_get_base(grace->ended));
	event_add(grace->ended, grace->has_thread ? NULL : &fallback);
}

static void on_period_ended(evutil_socket_t fd, short what, void *context)
{
	struct grace *grace = context;
	eventfd_t count;

	if (grace->has_thread) {
		pthread_join(grace->thread, NULL);
		eventfd_read(fd, &count);
		grace->has_thread = false;
	}
	grace->passed = grace->started;
	if (grace->wanted > grace->started)
		start_period(grace);
	reconciler_mark(grace->reconciler);
}

uint64_t grace_begin(struct grace *grace)
{
	datapath_commit(grace->datapath);

	/* A period that is under way began before the caller's writes, so it does not count. */
	grace->wanted = grace->started + 1;
	if (grace->started == grace->passed)
		start_period(grace);
	return grace->wanted;
}

bool grace_has_passed(const struct grace *grace, uint64_t period)
{
	return grace->passed >= period;
}

int grace_new(struct grace **out, struct agent *agent, struct reconciler *reconciler)
{
	AUTO(close) int fd = eventfd(0, EFD_CLOEXEC);
	AUTO(free) struct grace *grace = NULL;

	if (fd < 0)
		return -errno;
	grace = calloc(1, sizeof(*grace));
	if (!grace)
		return -ENOMEM;
	grace->ended = event_new(agent->base, fd, EV_READ, on_period_ended, grace);
	if (!grace->ended)
		return -ENOMEM;
	grace->datapath = agent->datapath;
	grace->reconciler = reconciler;
	grace->ended_fd = take_fd(&fd);
	*out = take(grace);
	return 0;
}

void grace_free(struct grace *grace)
{
	if (!grace)
		return;
	if (grace->has_thread)
		pthread_join(grace->thread, NULL);
	event_free(grace->ended);
	close(grace->ended_fd);
	free(grace);
}
