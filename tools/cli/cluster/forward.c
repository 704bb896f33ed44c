/* Runs a command of kubectl weft on one node. */
#include <string.h>

#include "tools/cli/cluster/cluster.h"
#include "tools/cli/cluster/exec.h"

static bool is_cluster_option(const struct cli_option *option)
{
	for (const struct cli_option *own = cli_cluster_options; own->name; own++)
		if (own == option)
			return true;
	return false;
}

/* Repeats the command line, without the options that only say how to reach the node. */
static void add_arguments(struct remote *remote, const struct cli *cli)
{
	remote_add_argument(remote, cli->command->name);
	for (size_t i = 0; i < cli->given_count; i++) {
		const struct cli_option *option = cli->given[i].option;
		AUTO(free)
		char *text = text_printf("--%s%s%s", option->name, option->value ? "=" : "",
					 cli->given[i].value);

		if (!is_cluster_option(option))
			remote_add_argument(remote, text);
	}
	remote_add_argument(remote, "--");
	for (size_t i = 0; i < cli->arg_count; i++)
		remote_add_argument(remote, cli->args[i]);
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

/* Returns the pod's node if it can be asked, and otherwise the first that can. */
static size_t choose_node(struct remote *remote, const char *pod)
{
	AUTO(free) char *home = node_of_pod(remote, pod);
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

static int forward(struct cli *cli, struct remote *remote)
{
	struct remote_node *node = &remote->nodes[0];
	int error;

	add_arguments(remote, cli);
	remote->on_progress = copy_output;
	error = remote_exec(remote);
	if (error)
		return error;
	if (node->exit_status < 0)
		return fail(-EHOSTUNREACH, "%s did not answer: %s", node->name, node->error);
	return node->exit_status;
}

int cluster_forward(struct cli *cli)
{
	AUTO(remote_close) struct remote *remote = NULL;
	int error;

	if (!cli_flag(cli, "node"))
		return cli_usage_error(cli, "%s is about one node: give --node",
				       cli->command->name);
	error = remote_open(&remote, cli, false);
	if (error)
		return error;
	if (remote->count > 1)
		return cli_usage_error(cli, "%s takes only one --node", cli->command->name);
	return forward(cli, remote);
}

int cluster_forward_near(struct cli *cli, const char *pod)
{
	AUTO(remote_close) struct remote *remote = NULL;
	int error = remote_open(&remote, cli, true);

	if (error)
		return error;
	remote_keep_only(remote, choose_node(remote, pod));
	return forward(cli, remote);
}
