#include "agent/core/agent.h"

#include <ctype.h>
#include <errno.h>
#include <event2/event.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdarg.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <utlist.h>

#include "agent/core/internal.h"
#include "agent/core/api.h"
#include "lib/base/file.h"
#include "lib/base/log.h"

#define LOCK_NAME "weftd.lock"
#define LOCK_WAIT_MS 3000

/* A timer, or a listener for readiness. */
struct hook {
	struct event *event;
	void (*run)(void *context);
	void (*changed)(bool ready, void *context);
	void *context;
	struct hook *next;
};

static const struct config_key agent_keys[] = {
	{ "nodeName", CONFIG_STRING,
	  .help = "The name of this node's Node object. Empty means $NODE_NAME, or else the host name." },
	{ "ipam", CONFIG_ENUM, "overlay",
	  "Where pods' addresses come from: blocks of podCIDRs, tunnelled between nodes, or the VNet.",
	  .choices = CONFIG_CHOICES("overlay", "vnet") },
	{ "podCIDRs", CONFIG_PREFIXES, "10.244.0.0/16",
	  .help = "The cluster's pod ranges, which also say whether pods get IPv4, IPv6 or both. For the overlay, one for each family, and on AKS the same as --pod-cidr. With ipam: vnet, the node subnets." },
	{ "runDir", CONFIG_STRING, RUN_DIR_DEFAULT,
	  .help = "Holds the agent's socket and its records. It must be empty after a reboot." },
	{ "log.level", CONFIG_ENUM, "info", "The least severe messages that are logged.",
	  .choices = CONFIG_CHOICES("error", "warn", "info", "debug") },
	{ "log.format", CONFIG_ENUM, "text", "The form of log lines.",
	  .choices = CONFIG_CHOICES("text", "json") },
	{ "metrics.address", CONFIG_STRING, ":9760",
	  .help = "Where /metrics, /livez and /readyz are served: ADDRESS:PORT, or :PORT for every address. Empty turns them off." },
	{},
};

static struct module *modules;

static int module_compare(const struct module *a, const struct module *b)
{
	return a->stage != b->stage ? (int)a->stage - (int)b->stage : strcmp(a->name, b->name);
}

void module_register(struct module *module)
{
	LL_INSERT_INORDER(modules, module, module_compare);
}

struct module *module_first(void)
{
	return modules;
}

int agent_config_new(struct config **out)
{
	AUTO(config_free) struct config *config = NULL;
	int err = config_new(&config) ?: config_declare(config, agent_keys);

	for (const struct module *module = modules; module && !err; module = module->next)
		err = config_declare(config, module->keys);
	if (!err)
		*out = take(config);
	return err;
}

/* ---- Readiness ---- */

static struct condition *set_condition(struct agent *agent, const char *name, bool met)
{
	struct agent_private *private = agent->private;
	struct condition *condition;

	LL_FOREACH(private->conditions, condition)
		if (strcmp(condition->name, name) == 0)
			break;
	if (!condition) {
		condition = calloc(1, sizeof(*condition));
		if (!condition) {
			agent_stop(agent,
				   fail_errno(-ENOMEM, "cannot track the state of %s", name));
			return NULL;
		}
		condition->name = name;
		LL_APPEND(private->conditions, condition);
	}

	if (condition->met != met || !met)
		event_active(private->readiness_check, EV_TIMEOUT, 0);
	condition->met = met;
	return condition;
}

void agent_not_ready(struct agent *agent, const char *condition, const char *format, ...)
{
	struct condition *entry = set_condition(agent, condition, false);
	va_list args;

	if (!entry)
		return;
	va_start(args, format);
	vsnprintf(entry->reason, sizeof(entry->reason), format, args);
	va_end(args);
}

void agent_ready(struct agent *agent, const char *condition)
{
	set_condition(agent, condition, true);
}

static const struct condition *first_unmet(const struct agent *agent)
{
	const struct condition *condition = agent->private->conditions;

	while (condition && condition->met)
		condition = condition->next;
	return condition;
}

bool agent_is_ready(const struct agent *agent)
{
	return agent->private->opened && !first_unmet(agent);
}

static void on_readiness_check(evutil_socket_t fd, short what, void *context)
{
	struct agent *agent = context;
	const struct condition *unmet = first_unmet(agent);
	bool ready = !unmet;
	const struct hook *hook;

	if (ready == agent->private->announced_ready)
		return;
	agent->private->announced_ready = ready;

	if (unmet)
		log_warn("no longer ready: %s: %s", unmet->name, unmet->reason);
	else
		log_info("ready, %llu ms after starting",
			 (unsigned long long)(monotonic_ms() - agent->private->started_ms));
	LL_FOREACH(agent->private->readiness_hooks, hook)
		hook->changed(ready, hook->context);
}

int agent_on_readiness(struct agent *agent, void (*changed)(bool ready, void *context),
		       void *context)
{
	struct hook *hook = calloc(1, sizeof(*hook));

	if (!hook)
		return -ENOMEM;
	*hook = (struct hook){ .changed = changed, .context = context };
	LL_APPEND(agent->private->readiness_hooks, hook);
	return 0;
}

/* ---- Timers ---- */

static void on_timer(evutil_socket_t fd, short what, void *context)
{
	const struct hook *hook = context;

	hook->run(hook->context);
}

int agent_every(struct agent *agent, uint64_t period_ms, void (*run)(void *context), void *context)
{
	struct timeval period = { period_ms / 1000, period_ms % 1000 * 1000 };
	struct hook *hook = calloc(1, sizeof(*hook));

	if (!hook)
		return -ENOMEM;
	*hook = (struct hook){ .run = run, .context = context };
	LL_PREPEND(agent->private->timers, hook);

	hook->event = event_new(agent->base, -1, EV_PERSIST, on_timer, hook);
	return hook->event && event_add(hook->event, &period) == 0 ? 0 : -ENOMEM;
}

static void free_hooks(struct hook **hooks)
{
	while (*hooks) {
		struct hook *hook = *hooks;

		*hooks = hook->next;
		if (hook->event)
			event_free(hook->event);
		free(hook);
	}
}

/* ---- Life cycle ---- */

void agent_stop(struct agent *agent, int error)
{
	if (!agent->private->result)
		agent->private->result = error;
	agent->private->stopped = true;
	event_base_loopbreak(agent->base);
}

static void on_signal(evutil_socket_t number, short what, void *agent)
{
	log_info("stopping on SIG%s; traffic keeps flowing", sigabbrev_np(number));
	agent_stop(agent, 0);
}

static int open_loop(struct agent *agent)
{
	static const int numbers[] = { SIGTERM, SIGINT };
	struct agent_private *private = agent->private;

	agent->base = event_base_new();
	if (!agent->base)
		return fail(-ENOMEM, "cannot make the event loop");

	private->readiness_check = evtimer_new(agent->base, on_readiness_check, agent);
	if (!private->readiness_check)
		return fail(-ENOMEM, "cannot make the event loop");

	signal(SIGPIPE, SIG_IGN);
	for (size_t i = 0; i < ARRAY_SIZE(numbers); i++) {
		private->signals[i] = evsignal_new(agent->base, numbers[i], on_signal, agent);
		if (!private->signals[i] || event_add(private->signals[i], NULL))
			return fail(-ENOMEM, "cannot handle signals");
	}
	return 0;
}

static int find_node_name(struct agent *agent)
{
	const char *name = config_string(agent->config, "nodeName");
	char host[HOST_NAME_MAX + 1] = "";

	if (!*name)
		name = getenv("NODE_NAME") ?: "";
	if (!*name && gethostname(host, sizeof(host) - 1) == 0) {
		/* As the kubelet does. */
		for (char *letter = host; *letter; letter++)
			*letter = (char)tolower((unsigned char)*letter);
		name = host;
	}
	if (!*name)
		return fail(-EINVAL, "this node has no name: set nodeName");

	agent->node_name = agent->private->node_name = strdup(name);
	return agent->node_name ? 0 : fail_errno(-ENOMEM, "cannot start");
}

/* Two agents would fight over the tables. One that was just killed takes a moment to let go. */
static int lock_run_dir(struct agent *agent)
{
	uint64_t deadline = monotonic_ms() + LOCK_WAIT_MS;
	char path[PATH_MAX];
	int err = file_make_dirs(agent->run_dir, 0700);

	if (err || chmod(agent->run_dir, 0700))
		return fail_errno(err ?: -errno, "cannot use %s as runDir", agent->run_dir);

	snprintf(path, sizeof(path), "%s/" LOCK_NAME, agent->run_dir);
	agent->private->lock_fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
	if (agent->private->lock_fd < 0)
		return fail_errno(-errno, "cannot open %s", path);

	while (flock(agent->private->lock_fd, LOCK_EX | LOCK_NB)) {
		if (errno != EWOULDBLOCK)
			return fail_errno(-errno, "cannot lock %s", path);
		if (monotonic_ms() > deadline)
			return fail(-EBUSY, "another weftd is running: it holds %s", path);
		usleep(20000);
	}
	return 0;
}

static int open_api(struct agent *agent)
{
	char path[PATH_MAX];

	snprintf(path, sizeof(path), "%s/" SOCKET_NAME, agent->run_dir);
	return api_open(&agent->api, agent->base, path) ?: report_open(agent);
}

static int open_modules(struct agent *agent)
{
	for (struct module *module = modules; module; module = module->next) {
		uint64_t start = monotonic_ms();
		int err;

		agent->private->last_opened = module;
		err = module->open ? module->open(agent) : 0;
		if (err) {
			if (!*log_last_error())
				log_errno(err, "cannot start the %s module", module->name);
			return err;
		}
		log_debug("%s opened in %llu ms", module->name,
			  (unsigned long long)(monotonic_ms() - start));
	}
	return 0;
}

int agent_open(struct agent **out, struct config *config)
{
	AUTO(agent_close) struct agent *agent = calloc(1, sizeof(*agent));
	int err;

	if (!agent || !(agent->private = calloc(1, sizeof(*agent->private))))
		return fail_errno(-ENOMEM, "cannot start");

	agent->private->lock_fd = -1;
	agent->private->started_ms = monotonic_ms();
	agent->config = config;
	agent->run_dir = config_string(config, "runDir");
	agent->ipam_mode = config_enum(config, "ipam");

	err = find_node_name(agent) ?: open_loop(agent) ?: lock_run_dir(agent);
	if (err)
		return err;

	log_info("weftd %s starting on node %s", WEFT_VERSION, agent->node_name);
	err = open_api(agent) ?: open_modules(agent);
	if (err)
		return err;

	agent->private->opened = true;
	for (const struct module *module = modules; module; module = module->next)
		if (module->start)
			module->start(agent);
	event_active(agent->private->readiness_check, EV_TIMEOUT, 0);
	*out = take(agent);
	return 0;
}

int agent_run(struct agent *agent)
{
	if (!agent->private->stopped && event_base_dispatch(agent->base) < 0)
		return fail(-EIO, "the event loop failed");
	return agent->private->result;
}

static void close_modules(struct agent *agent, const struct module *module)
{
	if (module != agent->private->last_opened)
		close_modules(agent, module->next);
	if (module->close)
		module->close(agent);
}

void agent_close(struct agent *agent)
{
	struct agent_private *private = agent ? agent->private : NULL;
	struct condition *condition, *next;

	if (!private) {
		free(agent);
		return;
	}

	report_close(agent);
	api_close(take(agent->api));
	free_hooks(&private->timers);
	if (private->last_opened)
		close_modules(agent, modules);

	free_hooks(&private->readiness_hooks);
	LL_FOREACH_SAFE(private->conditions, condition, next)
		free(condition);
	for (size_t i = 0; i < ARRAY_SIZE(private->signals); i++)
		if (private->signals[i])
			event_free(private->signals[i]);
	if (private->readiness_check)
		event_free(private->readiness_check);
	if (agent->base)
		event_base_free(agent->base);
	auto_close(&private->lock_fd);
	free(private->node_name);
	free(private);
	free(agent);
}
