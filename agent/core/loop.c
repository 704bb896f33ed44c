/*
 * The event loop. One turn polls, runs the handlers of whatever is ready, gives one reconciler a
 * time slice, and lets the modules commit. The length of a turn is how long a request can wait.
 */
#include <errno.h>
#include <signal.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <utlist.h>

#include "agent/core/api.h"
#include "agent/core/internal.h"
#include "lib/base/log.h"
#include "lib/base/timer.h"
#include "lib/linux/thread.h"

#define SLOW_TURN_SECONDS 0.02

struct timer {
	struct event *event;
	void (*run)(void *context);
	void *context;
	struct timer *next;
};

struct job {
	int (*work)(void *context);
	void *context;
	int result;
	int done_fd;
};

/* When the current turn's poll returned; 0 before it has. */
static __thread uint64_t turn_start_ns;

/*
 * libevent 2.1 has no hook between its poll and the handlers (2.2 adds evwatch_check_new()), so
 * this takes the place of the C library's function in order to note the time.
 */
int epoll_wait(int fd, struct epoll_event *events, int maxevents, int timeout)
{
	uint64_t called_ns = clock_ns(CLOCK_MONOTONIC);
	int count = epoll_pwait(fd, events, maxevents, timeout, NULL);

	/* libevent may poll more than once in a turn. The time spent waiting does not count. */
	turn_start_ns += clock_ns(CLOCK_MONOTONIC) - (turn_start_ns ? called_ns : 0);
	return count;
}

static void record_turn(struct agent_core *core, const char *reconciler, uint64_t handlers_end_ns)
{
	double seconds = (double)(clock_ns(CLOCK_MONOTONIC) - turn_start_ns) / 1e9;

	histogram_observe(&core->turn_seconds, seconds);
	if (seconds > core->longest_turn_seconds)
		core->longest_turn_seconds = seconds;
	if (seconds > SLOW_TURN_SECONDS)
		log_debug(
			"a turn of the event loop took %.0f ms, of which handlers %.0f (reconciler: %s)",
			seconds * 1000, (double)(handlers_end_ns - turn_start_ns) / 1e6,
			reconciler ?: "none");
}

int agent_run(struct agent *agent)
{
	struct agent_core *core = agent->core;

	while (!core->stopped) {
		int flags = EVLOOP_ONCE | (reconcilers_have_work(agent) ? EVLOOP_NONBLOCK : 0);
		bool starting = !core->has_been_ready;
		uint64_t handlers_end_ns;
		const char *reconciler;

		turn_start_ns = 0;
		if (event_base_loop(agent->base, flags) < 0)
			return fail(-EIO, "the event loop failed");
		handlers_end_ns = clock_ns(CLOCK_MONOTONIC);
		reconciler = core->stopped ? NULL : reconcilers_run_one(agent);
		if (!core->stopped)
			readiness_announce(agent);
		for (const struct module *const *module = core->modules; *module; module++)
			if ((*module)->end_turn)
				(*module)->end_turn(agent);
		if (!starting && turn_start_ns)
			record_turn(core, reconciler, handlers_end_ns);
	}
	return core->result;
}

void agent_stop(struct agent *agent, int error)
{
	if (!agent->core->result)
		agent->core->result = error;
	agent->core->stopped = true;
	event_base_loopbreak(agent->base);
}

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	const struct timer *timer = context;

	timer->run(timer->context);
}

int agent_every(struct agent *agent, uint64_t period_ms, void (*run)(void *context), void *context)
{
	struct timer *timer = calloc(1, sizeof(*timer));

	if (!timer)
		return -ENOMEM;
	*timer = (struct timer){ .run = run, .context = context };
	LL_PREPEND(agent->core->timers, timer);

	timer->event = event_new(agent->base, -1, EV_PERSIST, on_timer, timer);
	if (!timer->event)
		return -ENOMEM;
	timer_arm(timer->event, period_ms);
	return 0;
}

static void *run_job(void *context)
{
	struct job *job = context;

	job->result = job->work(job->context);
	eventfd_write(job->done_fd, 1);
	return NULL;
}

static void on_job_done(evutil_socket_t fd, short what, void *base)
{
	event_base_loopbreak(base);
}

int agent_run_in_thread(struct agent *agent, int (*work)(void *context), void *context)
{
	AUTO(close) int fd = agent->has_early_work ? eventfd(0, EFD_CLOEXEC) : -1;
	struct event *done =
		fd < 0 ? NULL : event_new(agent->base, fd, EV_READ, on_job_done, agent->base);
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
	timer_free(done);
	return job.result;
}

static void on_signal(evutil_socket_t number, short what, void *agent)
{
	log_info("stopping on SIG%s; traffic keeps flowing", sigabbrev_np(number));
	agent_stop(agent, 0);
}

int loop_open(struct agent *agent)
{
	static const int numbers[] = { SIGTERM, SIGINT };
	struct agent_core *core = agent->core;

	agent->base = event_base_new();
	if (!agent->base)
		return fail(-ENOMEM, "cannot make the event loop");

	signal(SIGPIPE, SIG_IGN);
	for (size_t i = 0; i < ARRAY_SIZE(numbers); i++) {
		core->signals[i] = evsignal_new(agent->base, numbers[i], on_signal, agent);
		if (!core->signals[i] || event_add(core->signals[i], NULL))
			return fail(-ENOMEM, "cannot handle signals");
	}
	return 0;
}

void loop_close(struct agent *agent)
{
	struct agent_core *core = agent->core;
	struct timer *timer, *next;

	LL_FOREACH_SAFE(core->timers, timer, next) {
		timer_free(timer->event);
		free(timer);
	}
	for (size_t i = 0; i < ARRAY_SIZE(core->signals); i++)
		timer_free(core->signals[i]);
	if (agent->base)
		event_base_free(agent->base);
}
