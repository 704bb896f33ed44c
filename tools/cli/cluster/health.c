#include "tools/cli/cluster/health.h"

#include <string.h>

#include "tools/cli/cluster/pod_state.h"

#define DESCRIBE_IT "kubectl describe pod shows its events and the end of its log."

static cJSON *add_problem(cJSON *problems, const char *remedy, const char *prefix, const char *text)
{
	AUTO(free) char *message = text_printf("%s%s", prefix, text);
	cJSON *problem = cJSON_CreateObject();

	cJSON_AddStringToObject(problem, "module", "pod");
	cJSON_AddStringToObject(problem, "message", message ?: text);
	cJSON_AddStringToObject(problem, "remedy", remedy);
	if (!cJSON_AddItemToArray(problems, problem))
		cJSON_Delete(take(problem));
	return problem;
}

static bool is_lasting_agent(const struct remote_pod *pod)
{
	return !pod->is_reader && !json_get(pod->json, "deletionTimestamp");
}

static const struct remote_pod *newest_agent(const struct remote_node *node, size_t *count)
{
	const struct remote_pod *newest = NULL;

	for (size_t i = 0; i < node->pods.count; i++) {
		const struct remote_pod *pod = &node->pods.items[i];

		if (!is_lasting_agent(pod))
			continue;
		++*count;
		if (!newest || strcmp(json_string(pod->json, "creationTimestamp", ""),
				      json_string(newest->json, "creationTimestamp", "")) >= 0)
			newest = pod;
	}
	return newest;
}

/* The old agent answers for the node until its pod is deleted, and so hides a failing new one. */
static const char *check_upgrade(const struct remote_pod *pod, cJSON *problems)
{
	char text[POD_TEXT_SIZE];
	enum pod_state state = pod_state(pod->json, text);

	if (state != POD_FINE && state != POD_UNREADY && state != POD_STARTING) {
		add_problem(problems, "Correct the release, or undo it with helm rollback.",
			    "the new agent's ", text);
		return "UPGRADE FAILING";
	}
	if (state == POD_FINE)
		text_append(text, sizeof(text), " has not replaced the old one yet");
	add_problem(problems, "Wait for the rollout. If this lasts, read that pod's log.",
		    "the new agent's ", text);
	return "UPGRADING";
}

static const char *check_agent(const struct remote_node *node, cJSON *problems)
{
	static const char *const states[] = {
		[POD_CRASHING] = "CRASHING", [POD_STARTING] = "STARTING", [POD_BROKEN] = "DOWN"
	};
	char text[POD_TEXT_SIZE];
	size_t count = 0;
	const struct remote_pod *pod = newest_agent(node, &count);
	enum pod_state state;

	if (!pod) {
		add_problem(problems,
			    "Check the node's name, and the DaemonSet's events, nodeSelector and "
			    "tolerations.",
			    "", "it has no agent's pod");
		return "NO AGENT";
	}
	if (count > 1)
		return check_upgrade(pod, problems);
	state = pod_state(pod->json, text);

	/* The agent itself says whether it is ready, and sooner than its probe does. */
	if (state != POD_FINE && state != POD_UNREADY)
		cJSON_AddBoolToObject(add_problem(problems, DESCRIBE_IT, "the agent's ", text),
				      "past", state == POD_RESTARTED);
	if (!states[state] && pod_sidecar_is_down(pod->json, text))
		add_problem(problems, DESCRIBE_IT, "the ", text);
	return states[state];
}

const char *health_check_pods(const struct remote_node *node, const cJSON *status, cJSON *problems)
{
	const char *state = NULL;

	/* An agent that knows of its successor's failure has listed that problem itself. */
	if (json_get(status, "modules.upgrade.failedPod")) {
		state = "UPGRADE FAILING";
	} else if (node->remote->knows_agents) {
		state = check_agent(node, problems);
	} else if (json_number(status, "modules.cluster.agentPods", 0) > 1) {
		add_problem(problems, "An administrator's kubectl weft status says which.", "",
			    "a new agent is starting or failing, and has not replaced the old one");
		state = "UPGRADING";
	}
	for (size_t i = 0; i < node->pods.count; i++) {
		const struct remote_pod *pod = &node->pods.items[i];
		char text[POD_TEXT_SIZE];

		if (pod->is_reader && pod_state(pod->json, text) >= POD_CRASHING)
			add_problem(problems, DESCRIBE_IT, "the readers' ", text);
	}
	return state;
}
