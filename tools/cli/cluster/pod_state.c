#include "tools/cli/cluster/pod_state.h"

#include <stdio.h>
#include <string.h>

#include "lib/base/text.h"
#include "lib/flow/record/flow.h"

/* The kubelet too forgets a container's crashes after ten minutes. */
#define RESTART_MEMORY_S 600
#define SETTLED_S 60

static double seconds_at(const cJSON *json, const char *path)
{
	uint64_t time_ns = 0;

	flow_time_parse(json_string(json, path, ""), &time_ns);
	return (double)time_ns / 1e9;
}

/* A container that fails has the end of its log as its message. */
static void append_last_line(char *text, const char *message)
{
	size_t end = strlen(message), start;

	while (end && message[end - 1] == '\n')
		end--;
	for (start = end; start && message[start - 1] != '\n'; start--)
		;
	if (start < end)
		text_append(text, POD_TEXT_SIZE, ": %.*s", (int)(end - start), message + start);
}

static void append_exit(char *text, const cJSON *container, const cJSON *end)
{
	text_append(text, POD_TEXT_SIZE, "; restarts: %.0f; last exit: %.0f (%s)",
		    json_number(container, "restartCount", 0), json_number(end, "exitCode", 0),
		    json_string(end, "reason", "no reason"));
	append_last_line(text, json_string(end, "message", ""));
}

/* Returns POD_FINE if the container runs, or is only waiting for its turn. */
static enum pod_state check_stopped(const cJSON *container, bool is_init, char *text)
{
	const char *reason = json_string(container, "state.waiting.reason", NULL);
	const cJSON *end = json_get(container, "state.terminated");

	if (reason && (!strcmp(reason, "PodInitializing") || !strcmp(reason, "ContainerCreating")))
		return POD_FINE;
	if (!reason && (!end || (is_init && json_number(end, "exitCode", 0) == 0)))
		return POD_FINE;
	text_append(text, POD_TEXT_SIZE, " is down (%s)", reason ?: "exited");
	if (!end)
		end = json_get(container, "lastState.terminated");
	if (end)
		append_exit(text, container, end);
	else
		append_last_line(text, json_string(container, "state.waiting.message", ""));
	return POD_BROKEN;
}

/* Between two crashes a container runs, and may even be Ready. */
static enum pod_state check_restarts(const cJSON *container, char *text)
{
	const cJSON *end = json_get(container, "lastState.terminated");
	double up_s = (double)time(NULL) - seconds_at(container, "state.running.startedAt");
	double ran_s = seconds_at(end, "finishedAt") - seconds_at(end, "startedAt");

	if (!end || up_s > RESTART_MEMORY_S)
		return POD_FINE;
	text_append(text, POD_TEXT_SIZE, " has restarted");
	append_exit(text, container, end);

	/* Of a container that a reboot has swept away, the kubelet knows no times. */
	if (json_number(container, "restartCount", 0) <= 1 || ran_s >= RESTART_MEMORY_S ||
	    !*json_string(end, "startedAt", ""))
		return POD_RESTARTED;
	return up_s < SETTLED_S ? POD_CRASHING : POD_RESTARTED_AGAIN;
}

const cJSON *pod_main_status(const cJSON *pod)
{
	const cJSON *status;

	cJSON_ArrayForEach(status, json_get(pod, "status.containerStatuses"))
		if (!strcmp(json_string(status, "name", ""), json_string(pod, "container", "")))
			return status;
	return NULL;
}

bool pod_sidecar_is_down(const cJSON *pod, char text[POD_TEXT_SIZE])
{
	const cJSON *container;

	cJSON_ArrayForEach(container, json_get(pod, "status.containerStatuses")) {
		snprintf(text, POD_TEXT_SIZE, "container %s of pod %s/%s",
			 json_string(container, "name", ""), json_string(pod, "namespace", ""),
			 json_string(pod, "name", ""));
		if (container != pod_main_status(pod) && check_stopped(container, false, text))
			return true;
	}
	return false;
}

enum pod_state pod_state(const cJSON *pod, char text[POD_TEXT_SIZE])
{
	const cJSON *container = pod_main_status(pod);
	const cJSON *item;
	enum pod_state state;

	snprintf(text, POD_TEXT_SIZE, "pod %s/%s", json_string(pod, "namespace", ""),
		 json_string(pod, "name", ""));
	cJSON_ArrayForEach(item, json_get(pod, "status.initContainerStatuses"))
		if (check_stopped(item, true, text))
			return POD_BROKEN;
	if (check_stopped(container, false, text))
		return POD_BROKEN;
	if (!json_get(container, "state.running")) {
		const char *phase = json_string(pod, "status.phase", "Pending");
		const char *message = json_string(pod, "status.message", "");

		cJSON_ArrayForEach(item, json_get(pod, "status.conditions"))
			if (strcmp(json_string(item, "reason", ""), "Unschedulable") == 0)
				message = json_string(item, "message", "");
		text_append(text, POD_TEXT_SIZE, " is %s", phase);
		append_last_line(text, message);
		return *message || strcmp(phase, "Failed") == 0 ? POD_BROKEN : POD_STARTING;
	}
	state = check_restarts(container, text);
	if (state || json_bool(container, "ready", false))
		return state;
	text_append(text, POD_TEXT_SIZE, " is not Ready");
	return POD_UNREADY;
}
