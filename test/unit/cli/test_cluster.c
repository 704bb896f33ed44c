/* What kubectl weft makes of a node's pods and of its name. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>
#undef fail

#include "tools/cli/cluster/cluster.h"
#include "tools/cli/cluster/health.h"
#include "tools/cli/doctor/report.h"

#define WAITING(reason) "\"state\":{\"waiting\":{\"reason\":\"" reason "\"}}"
#define RUNNING "\"ready\":true,\"state\":{\"running\":{\"startedAt\":\"NOW\"}}"
#define RESTARTED(count, times) \
	RUNNING ",\"restartCount\":" #count ",\"lastState\":{\"terminated\":{" times "}}"
#define RAN_UNTIL(end) \
	"\"startedAt\":\"2026-01-01T00:00:00Z\",\"finishedAt\":\"2026-01-01T" end "Z\""

static const struct {
	const char *containers; /* the agent's status, and any after it */
	time_t up_s;
	const char *state;
	const char *problem;
	bool past;
} cases[] = {
	{ RUNNING, 5, "", "", false },
	{ WAITING("PodInitializing"), 0, "STARTING", "is Pending", false },
	{ WAITING("ImagePullBackOff"), 0, "DOWN", "is down (ImagePullBackOff)", false },
	{ WAITING("CrashLoopBackOff") ",\"lastState\":{\"terminated\":{\"message\":\"a\\nb\\n\"}}",
	  0, "DOWN", "(no reason): b", false },
	{ RESTARTED(2, RAN_UNTIL("00:00:03")), 5, "CRASHING", "restarts: 2", false },
	{ RESTARTED(2, RAN_UNTIL("00:02:00")), 90, "", "restarts: 2", false },
	{ RESTARTED(2, RAN_UNTIL("00:00:03")), 700, "", "", false },
	{ RESTARTED(1, RAN_UNTIL("00:00:03")), 5, "", "restarts: 1", true },
	{ RESTARTED(3, RAN_UNTIL("09:00:00")), 5, "", "restarts: 3", true },
	{ RESTARTED(3, "\"startedAt\":null"), 5, "", "restarts: 3", true },
	{ RUNNING "},{\"name\":\"health\"," WAITING("CrashLoopBackOff"), 5, "",
	  "the container health of pod kube-system/weft-x is down", false },
};

static cJSON *pod_with(const char *containers, time_t started)
{
	AUTO(free)
	char *text = text_printf("{\"namespace\":\"kube-system\",\"name\":\"weft-x\","
				 "\"container\":\"agent\","
				 "\"status\":{\"containerStatuses\":[{\"name\":\"agent\",%s}]}}",
				 containers);
	cJSON *pod = cJSON_Parse(text);
	const cJSON *agent = cJSON_GetArrayItem(json_get(pod, "status.containerStatuses"), 0);
	cJSON *since = (cJSON *)json_get(agent, "state.running.startedAt");
	char time_text[32];

	assert_non_null(agent);
	strftime(time_text, sizeof(time_text), "%FT%TZ", gmtime(&started));
	if (since)
		cJSON_SetValuestring(since, time_text);
	return pod;
}

static void a_node_is_judged_by_its_agents_pod(void **unused)
{
	for (size_t i = 0; i < ARRAY_SIZE(cases); i++) {
		AUTO(cJSON_Delete) cJSON *problems = cJSON_CreateArray();
		AUTO(cJSON_Delete)
		cJSON *json = pod_with(cases[i].containers, time(NULL) - cases[i].up_s);
		struct remote remote = { .knows_agents = true };
		struct remote_pod pod = { .json = json };
		struct remote_node node = { .remote = &remote,
					    .pods = { .items = &pod, .count = 1 } };

		assert_string_equal(health_check_pods(&node, NULL, problems) ?: "", cases[i].state);
		assert_int_equal(cJSON_GetArraySize(problems), !!*cases[i].problem);
		assert_non_null(
			strstr(json_string(problems->child, "message", ""), cases[i].problem));
		assert_int_equal(json_bool(problems->child, "past", false), cases[i].past);
	}
}

static void a_nodes_archive_is_one_file_of_its_own(void **unused)
{
	static const char *const odd[] = { "../../x", "..\\..\\x", "c:x", "a\033[2J\n", "/etc" };
	char name[ARCHIVE_NAME_SIZE], other[ARCHIVE_NAME_SIZE], node[254] = {};

	archive_name_node(name, "aks-pool-12345678-vmss000000");
	assert_string_equal(name, "nodes/aks-pool-12345678-vmss000000.tar.gz");
	for (size_t i = 0; i < ARRAY_SIZE(odd); i++) {
		archive_name_node(name, odd[i]);
		assert_null(strpbrk(name + strlen("nodes/"), "/\\:\033\n"));
	}
	archive_name_node(name, memset(node, 'a', sizeof(node) - 1));
	node[200] = 'b';
	archive_name_node(other, node);
	assert_string_not_equal(name, other);
	assert_string_equal(name + strlen(name) - strlen(".tar.gz"), ".tar.gz");
}

static void what_a_node_prints_stays_text(void **state)
{
	static const char output[] = "caf\xc3\xa9\n\n\033]0;title\a\r\xc2\x9b\nno end\033";
	struct evbuffer *buffer = evbuffer_new();
	AUTO(free) char *printed = NULL;
	size_t size;
	FILE *file = open_memstream(&printed, &size);

	for (size_t i = 0; output[i]; i++) {
		evbuffer_add(buffer, &output[i], 1);
		cluster_copy_text(file, buffer, !output[i + 1]);
	}
	evbuffer_free(buffer);
	fclose(file);
	assert_string_equal(printed,
			    "caf\xc3\xa9\n\n\\x1b]0;title\\x07\\x0d\\xc2\\x9b\nno end\\x1b");
}

int main(void)
{
	const struct CMUnitTest tests[] = {
		cmocka_unit_test(a_node_is_judged_by_its_agents_pod),
		cmocka_unit_test(a_nodes_archive_is_one_file_of_its_own),
		cmocka_unit_test(what_a_node_prints_stays_text),
	};

	return cmocka_run_group_tests(tests, NULL, NULL);
}
