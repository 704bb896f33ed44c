/* At start-up, the kernel verifies programs in another thread while the loop reads lists. */
#include <event2/event.h>
#include <sys/eventfd.h>

#include "agent/core/agent.h"
#include "agent/core/api.h"
#include "lib/linux/thread.h"

struct job {
	int (*work)(void *context);
	void *context;
	int result;
	int done_fd;
};

static void *run_job(void *context)
{
	struct job *job = context;

	job->result = job->work(job->context);
	eventfd_write(job->done_fd, 1);
	return NULL;
}

static void on_done(evutil_socket_t fd, short what, void *base)
{
	event_base_loopbreak(base);
}

int agent_run_beside(struct agent *agent, int (*work)(void *context), void *context)
{
	AUTO(close) int fd = agent->has_early_work ? eventfd(0, EFD_CLOEXEC) : -1;
	struct event *done =
		fd < 0 ? NULL : event_new(agent->base, fd, EV_READ, on_done, agent->base);
	struct job job = { work, context, .done_fd = fd };
	pthread_t thread;

	if (done && event_add(done, NULL) == 0 && thread_start(&thread, run_job, &job) == 0) {
		api_pause(agent->api, true);
		event_base_dispatch(agent->base);
		api_pause(agent->api, false);
		pthread_join(thread, NULL);
	} else {
		job.result = work(context);
	}
	if (done)
		event_free(done);
	return job.result;
}
