#include "tools/cli/cluster/forward.h"

#include <errno.h>
#include <string.h>

#include "lib/base/log.h"
#include "lib/base/text.h"
#include "tools/cli/cluster/exec.h"

const struct cli_option cluster_options[] = {
	{ "kubeconfig", 0, "FILE", "In place of $KUBECONFIG or ~/.kube/config" },
	{ "context", 0, "NAME", "The kubeconfig's context to use" },
	{ "agent-namespace", 0, "NS", "Where Weft's pods are (weft-readers, else kube-system)" },
	{ "node", 0, "NAME", "Ask only this node; may be repeated" },
	{},
};

static bool is_command(const struct cli *cli, const char *name)
{
	return strcmp(cli->command->name, name) == 0;
}

/* ---- status: every node ---- */

static cJSON *status_of(struct remote_node *node)
{
	size_t size = evbuffer_get_length(node->out);
	cJSON *status = NULL;

	if (size && !json_parse(&status, (char *)evbuffer_pullup(node->out, -1), size, NULL))
		return status;
	status = cJSON_CreateObject();
	cJSON_AddStringToObject(status, "node", node->name);
	cJSON_AddFalseToObject(status, "ready");
	cJSON_AddStringToObject(status, "error", remote_failure(node));
	return status;
}

static void add_status_row(struct text_table *table, const cJSON *status)
{
	const cJSON *problems = json_get(status, "problems"), *condition;
	const char *error = json_string(status, "error", NULL);
	const char *note = json_string(cJSON_GetArrayItem(problems, 0), "message", "");
	char uptime[DURATION_TEXT_SIZE];

	cJSON_ArrayForEach(condition, json_get(status, "conditions"))
		if (!json_bool(condition, "ready", false))
			note = json_string(condition, "reason", "");
	text_format_duration(uptime, (uint64_t)json_number(status, "uptimeSeconds", 0) * 1000);
	text_table_field(table, status, "node");
	text_table_cell(table, "%s",
			error				    ? "NO ANSWER"
			: json_bool(status, "ready", false) ? "ready"
							    : "NOT READY");
	text_table_field(table, status, "version");
	text_table_cell(table, "%s", error ? "" : uptime);
	text_table_cell(table, "%d", cJSON_GetArraySize(problems));
	text_table_cell(table, "%s", error ?: note);
}

static int show_status(struct cli *cli)
{
	AUTO(text_table_free)
	struct text_table *table = text_table_new("NODE\tSTATE\tVERSION\tUP\tPROBLEMS\tNOTE");
	AUTO(cJSON_Delete) cJSON *all = cJSON_CreateObject();
	AUTO(remote_close) struct remote *remote = NULL;
	cJSON *nodes = cJSON_AddArrayToObject(all, "nodes");
	size_t ready = 0;
	int error;

	if (cli_flag(cli, "wait"))
		return cli_usage_error(cli, "--wait is for one node; use kubectl rollout status");
	error = remote_open(&remote, cli, true)
			?: remote_exec(remote,
				       (const char *const[]){ "relay", "/v1/status", NULL });
	if (error)
		return error;
	for (size_t i = 0; i < remote->count; i++) {
		cJSON *status = status_of(&remote->nodes[i]);

		ready += json_bool(status, "ready", false);
		add_status_row(table, status);
		if (!cJSON_AddItemToArray(nodes, status))
			cJSON_Delete(status);
	}
	cJSON_AddBoolToObject(all, "ready", ready == remote->count);
	error = cli->json ? cli_print_json(all) : text_table_print(table, stdout);
	if (!cli->json)
		printf("\n%zu of %zu nodes are ready\n", ready, remote->count);
	return error ?: ready == remote->count ? CLI_OK : CLI_FAILED;
}

/* ---- Any other command: one node ---- */

static bool is_cluster_option(const struct cli_option *option)
{
	for (const struct cli_option *own = cluster_options; own->name; own++)
		if (own == option)
			return true;
	return false;
}

static void arguments_free(char **arguments)
{
	for (char **argument = arguments; *argument; argument++)
		free(*argument);
	free(arguments);
}
DEFINE_AUTO(char **, arguments_free)

/* The command line again, less what was meant for this end. NULL without memory. */
static char **make_arguments(const struct cli *cli)
{
	AUTO(arguments_free)
	char **arguments = calloc(cli->given_count + cli->arg_count + 4, sizeof(*arguments));
	const char *name = cli->command->name, *space = strchrnul(name, ' ');
	char **next = arguments;

	if (!arguments || !(*next++ = strndup(name, space - name)) ||
	    (*space && !(*next++ = strdup(space + 1))))
		return NULL;
	for (size_t i = 0; i < cli->given_count; i++) {
		const struct cli_option *option = cli->given[i].option;
		char *text;

		if (is_cluster_option(option))
			continue;
		if (asprintf(&text, "--%s%s%s", option->name, option->value ? "=" : "",
			     cli->given[i].value) < 0)
			return NULL;
		*next++ = text;
	}
	if (!(*next++ = strdup("--")))
		return NULL;
	for (size_t i = 0; i < cli->arg_count; i++)
		if (!(*next++ = strdup(cli->args[i])))
			return NULL;
	return take(arguments);
}

/* NULL if the text names no pod, or the user may not see it. The caller frees it. */
static char *node_of_pod(struct remote *remote, const char *pod)
{
	const char *slash = pod ? strchr(pod, '/') : NULL;
	AUTO(cJSON_Delete) cJSON *object = NULL;
	struct parse_error error;
	char path[1024];

	if (!slash || pod[strspn(pod, "abcdefghijklmnopqrstuvwxyz0123456789.-/")] ||
	    strchr(slash + 1, '/'))
		return NULL;
	snprintf(path, sizeof(path), "/api/v1/namespaces/%.*s/pods/%s", (int)(slash - pod), pod,
		 slash + 1);
	if (kube_get(remote->client, path, &object, &error))
		return NULL;
	return strdup(json_string(object, "spec.nodeName", ""));
}

/* Every agent knows every policy, but only the client's own knows its choice of backends. */
static size_t choose_node(const struct cli *cli, struct remote *remote)
{
	AUTO(free) char *home = node_of_pod(remote, cli_value(cli, "from"));
	size_t chosen = 0;

	for (size_t i = remote->count; i--;) {
		if (!remote->nodes[i].exec_path)
			continue;
		if (home && strcmp(home, remote->nodes[i].name) == 0)
			return i;
		chosen = i;
	}
	return chosen;
}

static int copy_output(struct remote_node *node, void *context)
{
	while (evbuffer_get_length(node->out))
		if (evbuffer_write(node->out, STDOUT_FILENO) < 0)
			return fail_errno(-errno, "cannot write the output");
	while (evbuffer_get_length(node->err) && evbuffer_write(node->err, STDERR_FILENO) > 0)
		;
	return 0;
}

static int run_on_one_node(struct cli *cli)
{
	AUTO(arguments_free) char **arguments = make_arguments(cli);
	AUTO(remote_close) struct remote *remote = NULL;
	bool explains = is_command(cli, "explain");
	struct remote_node *node;
	int error;

	if (!arguments)
		return fail(-ENOMEM, "out of memory");
	if (!explains && !cli_flag(cli, "node"))
		return cli_usage_error(cli, "%s is about one node: give --node",
				       cli->command->name);
	error = remote_open(&remote, cli, explains);
	if (error)
		return error;
	if (!explains && remote->count > 1)
		return cli_usage_error(cli, "%s takes only one --node", cli->command->name);

	remote_keep_only(remote, choose_node(cli, remote));
	remote->on_progress = copy_output;
	node = &remote->nodes[0];
	error = remote_exec(remote, (const char *const *)arguments);
	if (!error && node->exit_status < 0)
		return fail(CLI_FAILED, "%s did not answer: %s", node->name, node->error);
	return error ?: node->exit_status;
}

static bool has_letter(const struct cli *cli, char letter)
{
	for (size_t i = 0; i < cli->given_count; i++)
		if (cli->given[i].option->letter == letter)
			return true;
	return false;
}

int cluster_run(struct cli *cli)
{
	static const char *const listings[] = { "explain", "endpoints", "services",    "nodes",
						"ipam",	   "doctor",	"connections", NULL };

	if (is_command(cli, "status"))
		return show_status(cli);
	if (is_command(cli, "explain") && has_letter(cli, 'f'))
		return cli->command->run(cli);
	for (const char *const *name = listings; *name; name++)
		if (is_command(cli, *name) && !cli_flag(cli, "bundle"))
			return run_on_one_node(cli);
	return cli_usage_error(cli,
			       "run this on the node, or in the agent's pod with kubectl exec");
}
