/* Finds the pod in which to run weft on each node. */
#include <string.h>

#include "lib/base/array.h"
#include "tools/cli/cluster/exec.h"

#define AGENT_NAMESPACE "kube-system"
#define READER_NAMESPACE "weft-readers"

struct search {
	struct remote *remote;
	const struct cli *cli;
	struct parse_error error;
	size_t listed;
	int (*add)(struct search *search, const cJSON *item);
};

static bool is_wanted(const struct cli *cli, const char *node)
{
	return cli_flag(cli, "node") ? cli_has_value(cli, "node", node) : *node;
}

static struct remote_node *find_or_add(struct remote *remote, const char *name)
{
	struct remote_node *node;

	for (size_t i = 0; i < remote->count; i++)
		if (strcmp(remote->nodes[i].name, name) == 0)
			return &remote->nodes[i];
	node = array_push(remote->nodes, remote->count, {});
	if (!node)
		return NULL;
	*node = (struct remote_node){
		.remote = remote,
		.name = strdup(name),
		.out = evbuffer_new(),
		.err = evbuffer_new(),
		.status = evbuffer_new(),
		.exit_status = -1,
		.error = "it has no pod of Weft's",
	};
	return node->name && node->out && node->err && node->status ? node : NULL;
}

/* During a rollout a node has two pods, and the one that is not being deleted is used. */
static int add_pod(struct search *search, const cJSON *pod)
{
	const cJSON *container = cJSON_GetArrayItem(json_get(pod, "spec.containers"), 0);
	AUTO(free) char *namespace = text_url_encode(json_string(pod, "metadata.namespace", ""));
	AUTO(free) char *name = text_url_encode(json_string(pod, "metadata.name", ""));
	AUTO(free) char *inside = text_url_encode(json_string(container, "name", ""));
	const char *phase = json_string(pod, "status.phase", "Pending");
	struct remote_node *node;

	search->listed++;
	if (!is_wanted(search->cli, json_string(pod, "spec.nodeName", "")))
		return 0;
	node = find_or_add(search->remote, json_string(pod, "spec.nodeName", ""));
	if (!node || !namespace || !name || !inside)
		return -ENOMEM;
	if (strcmp(phase, "Running") != 0) {
		snprintf(node->error, sizeof(node->error), "pod %s/%s is %s", namespace, name,
			 phase);
		return 0;
	}
	if (node->exec_path && json_get(pod, "metadata.deletionTimestamp"))
		return 0;
	free(node->exec_path);
	node->exec_path = text_printf("/api/v1/namespaces/%s/pods/%s/exec?container=%s", namespace,
				      name, inside);
	return node->exec_path ? 0 : -ENOMEM;
}

static int add_node(struct search *search, const cJSON *node)
{
	const char *name = json_string(node, "metadata.name", "");

	return !is_wanted(search->cli, name) || find_or_add(search->remote, name) ? 0 : -ENOMEM;
}

static int add_item(void *context, cJSON *item, struct parse_error *error)
{
	struct search *search = context;

	return search->add(search, item) ? parse_fail(error, -ENOMEM, 0, "out of memory") : 0;
}

static int list(struct search *search, const char *path,
		int (*add)(struct search *search, const cJSON *item))
{
	search->add = add;
	return kube_list(search->remote->client, path, add_item, search, &search->error);
}

static int list_pods(struct search *search, const char *namespace, const char *component)
{
	AUTO(free) char *encoded = text_url_encode(namespace);
	char path[1024];

	if (!encoded)
		return parse_fail(&search->error, -ENOMEM, 0, "out of memory");
	snprintf(path, sizeof(path),
		 "/api/v1/namespaces/%.300s/pods?labelSelector=app.kubernetes.io/name%%3Dweft,"
		 "app.kubernetes.io/component%%3D%s",
		 encoded, component);
	return list(search, path, add_pod);
}

/*
 * The read-only pods come first, because many users who may list the agents' pods may not exec into
 * them. No other namespace is searched: whoever can create a pod there could pose as an agent.
 */
static int find_pods(struct search *search, bool read_only)
{
	const char *given = cli_value(search->cli, "agent-namespace");
	const char *namespace = given ?: AGENT_NAMESPACE;
	int error = read_only ? list_pods(search, given ?: READER_NAMESPACE, "reader") : 0;

	if ((!error || error == -EACCES) && !search->listed)
		error = list_pods(search, namespace, "agent");
	if (error)
		return fail(error, "cannot list Weft's pods at %s: %s",
			    kube_client_server(search->remote->client), search->error.message);
	if (!search->listed)
		return fail(-ENOENT,
			    "Weft has no pods in %s; --agent-namespace names another place",
			    namespace);
	return 0;
}

/* Puts node2 before node10. */
static int compare_nodes(const void *left, const void *right)
{
	const char *a = ((const struct remote_node *)left)->name;
	const char *b = ((const struct remote_node *)right)->name;
	size_t digits_a, digits_b;
	bool in_number = false;

	for (; *a && *a == *b; a++, b++)
		in_number = *a >= '0' && *a <= '9';
	digits_a = strspn(a, "0123456789");
	digits_b = strspn(b, "0123456789");
	if (digits_a != digits_b && (in_number || (digits_a && digits_b)))
		return ORDER(digits_a, digits_b);
	return strcmp(a, b);
}

int remote_open(struct remote **out, struct cli *cli, bool read_only)
{
	const struct kube_options options = { .kubeconfig = cli_value(cli, "kubeconfig"),
					      .context = cli_value(cli, "context") };
	AUTO(remote_close) struct remote *remote = calloc(1, sizeof(*remote));
	struct search search = { .remote = remote, .cli = cli };
	int error;

	if (!remote || !(remote->base = event_base_new()) ||
	    !(remote->query = strdup("&stdin=true&stdout=true&stderr=true&command=weft")))
		return fail(-ENOMEM, "out of memory");
	error = kube_client_open(&remote->client, remote->base, &options, &search.error);
	if (error)
		return fail(error, "%s", search.error.message);
	error = find_pods(&search, read_only);
	if (error)
		return error;

	/* This finds the nodes that lack a pod. A user who may not list nodes goes without. */
	if (!cli_flag(cli, "node") &&
	    list(&search, "/api/v1/nodes?labelSelector=kubernetes.io/os!%3Dwindows", add_node) ==
		    -ENOMEM)
		return fail(-ENOMEM, "out of memory");
	for (size_t i = 0; i < cli->given_count; i++)
		if (strcmp(cli->given[i].option->name, "node") == 0 &&
		    !find_or_add(remote, cli->given[i].value))
			return fail(-ENOMEM, "out of memory");
	if (!remote->count)
		return fail(-ENOENT, "none of Weft's pods is on a node yet");

	qsort(remote->nodes, remote->count, sizeof(*remote->nodes), compare_nodes);
	*out = take(remote);
	return 0;
}
