#include "tools/cli/cluster/status.h"

#include <stdarg.h>
#include <string.h>

#include "tools/cli/cluster/health.h"

#define NODES_NAMED_MAX 3

/* One text, which many nodes may have in common. */
struct remark {
	struct hash_node node;
	char nodes[256];
	size_t count;
	char text[];
};

struct remarks {
	struct hash_index index;
	ARRAY(, struct remark *) list;
};

static void set_member(cJSON *object, const char *name, cJSON *value)
{
	cJSON_DeleteItemFromObjectCaseSensitive(object, name);
	if (!cJSON_AddItemToObject(object, name, value))
		cJSON_Delete(value);
}

/* UNKNOWN is a node on which nothing could be run. Its agent may well be healthy. */
static cJSON *status_of(struct remote_node *node)
{
	cJSON *status = remote_json(node);
	const char *state = json_bool(status, "ready", false) ? "ready" : "NOT READY", *by_pods;

	if (!status) {
		status = cJSON_CreateObject();
		state = node->exit_status < 0 ? "UNKNOWN" : "NO ANSWER";
		cJSON_AddStringToObject(status, "error", remote_failure(node));
	}
	if (!cJSON_IsArray(json_get(status, "problems")))
		set_member(status, "problems", cJSON_CreateArray());
	by_pods = health_check_pods(node, status,
				    cJSON_GetObjectItemCaseSensitive(status, "problems"));
	if (by_pods)
		state = by_pods;
	set_member(status, "node", cJSON_CreateString(node->name));
	set_member(status, "state", cJSON_CreateString(state));
	set_member(status, "ready", cJSON_CreateBool(strcmp(state, "ready") == 0));
	return status;
}

static void add_row(struct text_table *table, const cJSON *status)
{
	const cJSON *problems = json_get(status, "problems"), *condition;
	const char *note = json_string(status, "error", "");
	char uptime[DURATION_TEXT_SIZE];

	cJSON_ArrayForEach(condition, json_get(status, "conditions"))
		if (!json_bool(condition, "ready", false))
			note = json_string(condition, "reason", "");
	text_format_duration(uptime, (uint64_t)json_number(status, "uptimeSeconds", 0) * 1000);
	text_table_field(table, status, "node");
	text_table_field(table, status, "state");
	text_table_field(table, status, "version");
	text_table_cell(table, "%s", json_get(status, "error") ? "" : uptime);
	text_table_cell(table, "%d", cJSON_GetArraySize(problems));
	text_table_cell(table, "%s", note);
}

PRINTF(3, 4)
static bool add_remark(struct remarks *remarks, const cJSON *status, const char *format, ...)
{
	char text[LOG_MESSAGE_MAX];
	struct remark *remark;
	va_list arguments;

	va_start(arguments, format);
	vsnprintf(text, sizeof(text), format, arguments);
	va_end(arguments);
	remark = hash_find_string(&remarks->index, text);
	if (!remark) {
		remark = calloc(1, sizeof(*remark) + strlen(text) + 1);
		if (!remark || !array_push(remarks->list.items, remarks->list.count, remark)) {
			free(remark);
			return false;
		}
		memcpy(remark->text, text, strlen(text));
		hash_add_string(&remarks->index, remark, node, text);
	}
	if (remark->count++ < NODES_NAMED_MAX)
		text_append(remark->nodes, sizeof(remark->nodes), "%s%s",
			    *remark->nodes ? ", " : "", json_string(status, "node", ""));
	return true;
}

static bool add_problems(struct remarks *remarks, const cJSON *status)
{
	const cJSON *item;
	bool added = true;

	cJSON_ArrayForEach(item, json_get(status, "conditions"))
		if (!json_bool(item, "ready", false))
			added &= add_remark(remarks, status, "waiting for %s: %s",
					    json_string(item, "name", "?"),
					    json_string(item, "reason", ""));
	cJSON_ArrayForEach(item, json_get(status, "problems"))
		added &= add_remark(remarks, status, "%s: %s", json_string(item, "module", "?"),
				    json_string(item, "message", ""));
	return added;
}

static bool add_notes(struct remarks *remarks, const cJSON *status)
{
	const cJSON *module, *note;
	bool added = true;

	cJSON_ArrayForEach(module, json_get(status, "modules"))
		cJSON_ArrayForEach(note, json_get(module, "notes"))
			added &= add_remark(remarks, status, "%s: %s", module->string ?: "?",
					    json_string(note, "", ""));
	return added;
}

static int print_remarks(const cJSON *nodes, const char *title,
			 bool (*add)(struct remarks *remarks, const cJSON *status))
{
	size_t total = (size_t)cJSON_GetArraySize(nodes);
	struct remarks remarks = {};
	const cJSON *status;
	bool added = true;

	cJSON_ArrayForEach(status, nodes)
		added &= add(&remarks, status);
	if (remarks.list.count)
		printf("\n%s:\n", title);
	for (size_t i = 0; i < remarks.list.count; i++) {
		const struct remark *remark = remarks.list.items[i];

		if (total > 1 && remark->count == total)
			cli_print_line("  every node: %s", remark->text);
		else if (remark->count > NODES_NAMED_MAX)
			cli_print_line("  %s and %zu more: %s", remark->nodes,
				       remark->count - NODES_NAMED_MAX, remark->text);
		else
			cli_print_line("  %s: %s", remark->nodes, remark->text);
	}
	hash_clear(&remarks.index, free);
	free(remarks.list.items);
	return added ? 0 : fail(-ENOMEM, "out of memory");
}

static int print_text(const cJSON *all, size_t ready, size_t unseen)
{
	AUTO(text_table_free)
	struct text_table *table = text_table_new("NODE\tSTATE\tVERSION\tUP\tPROBLEMS\tNOTE");
	const cJSON *nodes = json_get(all, "nodes"), *status;
	size_t troubled = 0;

	cJSON_ArrayForEach(status, nodes) {
		add_row(table, status);
		troubled += cJSON_GetArraySize(json_get(status, "problems")) > 0;
	}
	if (text_table_print(table, stdout) ||
	    print_remarks(nodes, "Problems (kubectl weft doctor says what to do)", add_problems) ||
	    print_remarks(nodes, "Notes", add_notes))
		return -ENOMEM;
	printf("\n%zu of %zu nodes are ready", ready, (size_t)cJSON_GetArraySize(nodes) + unseen);
	if (troubled)
		printf("; problems on %zu", troubled);
	if (unseen)
		printf("; no pod of Weft's that you can see on %zu", unseen);
	putchar('\n');
	return 0;
}

/* A user who may not list the Nodes learns from the agents that some have no pod. */
static size_t count_unseen(const struct remote *remote, const cJSON *nodes)
{
	const cJSON *status;
	double known = 0;

	if (remote->knows_nodes || cli_flag(remote->cli, "node"))
		return 0;
	cJSON_ArrayForEach(status, nodes) {
		double count = json_number(status, "modules.nodes.count", 0) -
			       json_number(status, "modules.cluster.windowsNodes", 0);

		if (count > known)
			known = count;
	}
	return known > (double)remote->count && known < INT32_MAX ? (size_t)known - remote->count
								  : 0;
}

int cluster_status(struct cli *cli)
{
	AUTO(cJSON_Delete) cJSON *all = cJSON_CreateObject();
	AUTO(remote_close) struct remote *remote = NULL;
	cJSON *nodes = cJSON_AddArrayToObject(all, "nodes");
	size_t ready = 0, unseen;
	int error;

	if (cli_flag(cli, "wait"))
		return cli_usage_error(cli, "--wait is for one node; use kubectl rollout status");
	error = remote_open(&remote, cli, true);
	if (!error)
		error = remote_get(remote, "/v1/status");
	if (error)
		return error;
	for (size_t i = 0; i < remote->count; i++) {
		AUTO(cJSON_Delete) cJSON *status = status_of(remote->nodes[i]);

		if (!status || !nodes)
			return fail(-ENOMEM, "out of memory");
		ready += json_bool(status, "ready", false);
		cJSON_AddItemToArray(nodes, take(status));
	}
	unseen = count_unseen(remote, nodes);
	cJSON_AddNumberToObject(all, "unseenNodes", (double)unseen);
	cJSON_AddBoolToObject(all, "ready", ready == remote->count + unseen);
	error = cli->json ? cli_print_json(all) : print_text(all, ready, unseen);
	return !error && json_bool(all, "ready", false) ? CLI_OK : CLI_FAILED;
}
