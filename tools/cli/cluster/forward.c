/* Runs a command of kubectl weft on one node. */
#include <string.h>
#include <sys/param.h>

#include "tools/cli/cluster/cluster.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789.-"

/* A longer line is printed in pieces. */
#define PIECE_MAX 65536

static bool is_cluster_option(const struct cli_option *option)
{
	for (const struct cli_option *own = cli_cluster_options; own->name; own++)
		if (own == option)
			return true;
	return false;
}

void cluster_add_options(struct remote *remote, const char *omitted)
{
	const struct cli *cli = remote->cli;

	for (size_t i = 0; i < cli->given_count; i++) {
		const struct cli_option *option = cli->given[i].option;
		AUTO(free)
		char *text = text_printf("--%s%s%s", option->name, option->value ? "=" : "",
					 cli->given[i].value);

		if (!is_cluster_option(option) && strcmp(option->name, omitted) != 0)
			remote_add_argument(remote, text);
	}
	remote_add_argument(remote, "--");
	for (size_t i = 0; i < cli->arg_count; i++)
		remote_add_argument(remote, cli->args[i]);
}

int cluster_find_pod(struct remote *remote, const char *pod, struct remote_node **out,
		     struct parse_error *error)
{
	const char *slash = pod + strspn(pod, NAME_CHARACTERS), *name;
	AUTO(cJSON_Delete) cJSON *object = NULL;
	struct remote_node *node;
	char path[1024];
	int err;

	if (slash == pod || *slash != '/' || !slash[1] ||
	    slash[1 + strspn(slash + 1, NAME_CHARACTERS)])
		return parse_fail(error, -EINVAL, 0, "expected NAMESPACE/POD");
	snprintf(path, sizeof(path), "/api/v1/namespaces/%.*s/pods/%s", (int)(slash - pod), pod,
		 slash + 1);
	err = kube_get(remote->client, path, &object, error);
	if (err)
		return err;
	name = json_string(object, "spec.nodeName", "");
	if (!*name)
		return parse_fail(error, -ENOENT, 0, "it is not on a node yet");
	node = remote_find(remote, name);
	if (!node)
		return parse_fail(error, -ENOENT, 0, "it is on %s, where no agent was found", name);
	*out = node;
	return 0;
}

/* Returns the pod's node if it can be asked, and otherwise the first that can. */
static struct remote_node *choose_node(struct remote *remote, const char *pod)
{
	struct remote_node *home = NULL;
	struct parse_error ignored;

	if (pod && cluster_find_pod(remote, pod, &home, &ignored) == 0 && remote_can_ask(home))
		return home;
	for (size_t i = 0; i < remote->count; i++)
		if (remote_can_ask(remote->nodes[i]))
			return remote->nodes[i];
	return remote->nodes[0];
}

void cluster_copy_text(FILE *file, struct evbuffer *buffer, bool ended)
{
	static char text[PIECE_MAX + 1], escaped[4 * PIECE_MAX + 1];
	size_t waiting;

	while ((waiting = evbuffer_get_length(buffer))) {
		ev_ssize_t newline = evbuffer_search(buffer, "\n", 1, NULL).pos;
		size_t size = MIN(newline < 0 ? waiting : (size_t)newline, PIECE_MAX);

		/* The rest of a character may be still to come. */
		if (newline < 0 && !ended && waiting < PIECE_MAX)
			return;
		evbuffer_remove(buffer, text, size);
		text[size] = '\0';
		fputs(text_escape(escaped, sizeof(escaped), text), file);
		if ((ev_ssize_t)size == newline) {
			evbuffer_drain(buffer, 1);
			fputc('\n', file);
		}
	}
}

void cluster_copy_messages(struct remote_node *node)
{
	if (node->has_output || node->done)
		cluster_copy_text(stderr, node->err, node->done);
}

static int copy_output(struct remote_node *node, void *context)
{
	cluster_copy_text(stdout, node->out, node->done);
	if (fflush(stdout) || ferror(stdout))
		return fail_errno(-(errno ?: EIO), "cannot write the output");
	cluster_copy_messages(node);
	return 0;
}

static int forward(struct remote_node *node)
{
	struct remote *remote = node->remote;
	int error;

	remote_add_argument(remote, remote->cli->command->name);
	cluster_add_options(remote, "");
	remote->on_progress = copy_output;
	error = remote_exec_on(node);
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
	return forward(remote->nodes[0]);
}

int cluster_forward_near(struct cli *cli, const char *pod)
{
	AUTO(remote_close) struct remote *remote = NULL;
	int error = remote_open(&remote, cli, true);

	return error ? error : forward(choose_node(remote, pod));
}

int cluster_get_near(struct cli *cli, const char *pod, const char *path, cJSON **reply)
{
	AUTO(remote_close) struct remote *remote = NULL;
	int error = remote_open(&remote, cli, true);
	struct remote_node *node;

	if (error)
		return error;
	node = choose_node(remote, pod);
	remote_add_argument(remote, "relay");
	remote_add_argument(remote, path);
	error = remote_exec_on(node);
	if (error)
		return error;
	*reply = remote_json(node);
	return *reply ? 0 : fail(-EIO, "%s: %s", node->name, remote_failure(node));
}
