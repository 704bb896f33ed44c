/* What the agent says about itself: status, settings, recent logs, metrics and probes. */
#include <errno.h>
#include <stdarg.h>
#include <string.h>
#include <sys/resource.h>

#include "agent/core/internal.h"
#include "agent/core/api.h"
#include "lib/http/listener.h"
#include "lib/http/metrics.h"
#include "lib/base/file.h"
#include "lib/base/log.h"

#define METRICS_TYPE "text/plain; version=0.0.4; charset=utf-8"
#define LISTEN_RETRY_MS 2000

struct status {
	const char *module;
	cJSON *fields;
	cJSON *problems;
};

void status_summary(struct status *status, const char *format, ...)
{
	char text[LOG_MESSAGE_MAX];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	cJSON_DeleteItemFromObjectCaseSensitive(status->fields, "summary");
	cJSON_AddStringToObject(status->fields, "summary", text);
}

cJSON *status_fields(struct status *status)
{
	return status->fields;
}

void status_problem(struct status *status, const char *remedy, const char *format, ...)
{
	cJSON *problem = cJSON_CreateObject();
	char text[LOG_MESSAGE_MAX];
	va_list args;

	va_start(args, format);
	vsnprintf(text, sizeof(text), format, args);
	va_end(args);
	cJSON_AddStringToObject(problem, "module", status->module);
	cJSON_AddStringToObject(problem, "message", text);
	cJSON_AddStringToObject(problem, "remedy", remedy ?: "");
	if (!cJSON_AddItemToArray(status->problems, problem))
		cJSON_Delete(problem);
}

static void add_conditions(const struct agent *agent, cJSON *list)
{
	const struct condition *condition = agent->core->conditions;

	for (; list && condition->name; condition++) {
		cJSON *item = cJSON_CreateObject();

		cJSON_AddStringToObject(item, "name", condition->name);
		cJSON_AddBoolToObject(item, "ready", condition->met);
		if (!condition->met)
			cJSON_AddStringToObject(item, "reason", condition->reason);
		cJSON_AddItemToArray(list, item);
	}
}

static cJSON *build_status(struct agent *agent)
{
	uint64_t uptime_s = (monotonic_ms() - agent->core->started_ms) / 1000;
	struct status status = { .module = "agent" };
	cJSON *root = cJSON_CreateObject();
	cJSON *sections;

	cJSON_AddStringToObject(root, "node", agent->node_name);
	cJSON_AddStringToObject(root, "version", WEFT_VERSION);
	cJSON_AddBoolToObject(root, "ready", agent_is_ready(agent));
	cJSON_AddNumberToObject(root, "uptimeSeconds", (double)uptime_s);
	add_conditions(agent, cJSON_AddArrayToObject(root, "conditions"));
	status.problems = cJSON_AddArrayToObject(root, "problems");
	sections = cJSON_AddObjectToObject(root, "modules");

	if (agent->core->listener_error)
		status_problem(&status, "Free the port, or change metrics.address.",
			       "cannot serve metrics and probes on %s: %s",
			       config_string(agent->config, "metrics.address"),
			       strerror(-agent->core->listener_error));

	for (const struct module *const *module = agent->core->modules; *module; module++) {
		if (!(*module)->status)
			continue;
		status.module = (*module)->name;
		status.fields = cJSON_AddObjectToObject(sections, status.module);
		(*module)->status(agent, &status);
	}
	return root;
}

static double seconds_of(struct timeval time)
{
	return (double)time.tv_sec + (double)time.tv_usec / 1e6;
}

static void write_process_metrics(const struct agent *agent, struct metrics *metrics)
{
	uint64_t uptime_ms = monotonic_ms() - agent->core->started_ms;
	uint64_t started_s = (clock_ns(CLOCK_REALTIME) / 1000000 - uptime_ms) / 1000;
	AUTO(free) char *statm = NULL;
	struct rusage usage;

	metrics_gauge(metrics, "process_start_time_seconds",
		      "When the agent started, in Unix time.", (double)started_s);
	if (getrusage(RUSAGE_SELF, &usage) == 0)
		metrics_counter(metrics, "process_cpu_seconds_total",
				"CPU time that the agent used.",
				seconds_of(usage.ru_utime) + seconds_of(usage.ru_stime));
	if (file_read("/proc/self/statm", 256, &statm, NULL) == 0 && strchr(statm, ' '))
		metrics_gauge(metrics, "process_resident_memory_bytes",
			      "The agent's resident memory.",
			      strtod(strchr(statm, ' '), NULL) * getpagesize());
}

static void write_metrics(struct agent *agent, struct evbuffer *out)
{
	struct metrics metrics = { .out = out };

	metrics_family(&metrics, "weft_build_info", METRIC_GAUGE, "The agent's version.");
	metrics_sample(&metrics, LABELS("version", WEFT_VERSION), 1);
	metrics_gauge(&metrics, "weft_ready", "Whether the agent is ready.", agent_is_ready(agent));
	write_process_metrics(agent, &metrics);
	metrics_gauge(&metrics, "weft_loop_longest_stall_seconds",
		      "The longest turn of the event loop since the agent first became ready.",
		      agent->core->longest_turn_seconds);
	metrics_family(&metrics, "weft_loop_turn_seconds", METRIC_HISTOGRAM,
		       "Time between two polls of the event loop, during which requests wait.");
	metrics_histogram(&metrics, NULL, &agent->core->turn_seconds);

	for (const struct module *const *module = agent->core->modules; *module; module++)
		if ((*module)->metrics && agent->core->opened)
			(*module)->metrics(agent, &metrics);
}

static void get_status(struct api_request *request, void *agent)
{
	api_reply(request, API_OK, build_status(agent));
}

static void get_config(struct api_request *request, void *context)
{
	const struct agent *agent = context;

	api_reply(request, API_OK, config_to_json(agent->config));
}

static void get_logs(struct api_request *request, void *agent)
{
	AUTO(free) char *text = log_recent();

	if (text)
		api_reply_bytes(request, API_OK, "text/plain", text, strlen(text));
	else
		api_reply(request, API_INTERNAL, NULL);
}

static void get_metrics(struct api_request *request, void *agent)
{
	struct evbuffer *out = evbuffer_new();

	if (!out) {
		api_reply(request, API_INTERNAL, NULL);
		return;
	}
	write_metrics(agent, out);
	api_reply_bytes(request, API_OK, METRICS_TYPE, evbuffer_pullup(out, -1),
			evbuffer_get_length(out));
	evbuffer_free(out);
}

/* The port is open to the network, so it names the conditions but does not give their reasons. */
static void serve_readiness(const struct agent *agent, struct http_listener_reply *reply)
{
	if (agent_is_ready(agent)) {
		evbuffer_add_printf(reply->body, "ok\n");
		return;
	}

	reply->code = HTTP_SERVUNAVAIL;
	for (const struct condition *condition = agent->core->conditions; condition->name;
	     condition++)
		if (!condition->met)
			evbuffer_add_printf(reply->body, "waiting for %s\n", condition->name);
}

static void serve_port(const char *path, struct http_listener_reply *reply, void *agent)
{
	if (strcmp(path, "/metrics") == 0) {
		reply->content_type = METRICS_TYPE;
		write_metrics(agent, reply->body);
	} else if (strcmp(path, "/readyz") == 0) {
		serve_readiness(agent, reply);
	} else if (strcmp(path, "/livez") == 0) {
		evbuffer_add_printf(reply->body, "ok\n");
	} else {
		reply->code = HTTP_NOTFOUND;
	}
}

/* A port that is taken must not keep pods off the network, so this is tried again and again. */
static void listen_on_port(void *context)
{
	struct agent *agent = context;
	struct agent_core *core = agent->core;
	const char *address = config_string(agent->config, "metrics.address");
	int err;

	if (core->listener || !*address)
		return;

	err = http_listener_open(&core->listener, agent->base, address, serve_port, agent);
	if (err && err != core->listener_error)
		log_warn("cannot serve metrics and probes on %s, and will keep trying: %s", address,
			 strerror(-err));
	core->listener_error = err;
}

int report_check(const struct agent *agent)
{
	const char *address = config_string(agent->config, "metrics.address");

	if (*address && http_listener_port(address) < 0)
		return fail(-EINVAL, "metrics.address: expected ADDRESS:PORT or :PORT, not \"%s\"",
			    address);
	return 0;
}

int report_open(struct agent *agent)
{
	static const struct {
		const char *path;
		void (*handle)(struct api_request *request, void *context);
	} routes[] = {
		{ "/v1/status", get_status },
		{ "/v1/config", get_config },
		{ "/v1/logs", get_logs },
		{ "/v1/metrics", get_metrics },
	};
	int err = report_check(agent);

	if (err)
		return err;
	listen_on_port(agent);
	if (agent->core->listener_error &&
	    agent_every(agent, LISTEN_RETRY_MS, listen_on_port, agent))
		return fail_errno(-ENOMEM, "cannot start");

	for (size_t i = 0; !err && i < ARRAY_SIZE(routes); i++)
		err = api_route(agent->api, API_GET, routes[i].path, routes[i].handle, agent);
	return err;
}

void report_close(struct agent *agent)
{
	http_listener_close(take(agent->core->listener));
}
