/* Which pod to ask on each node. */
#include <errno.h>
#include <string.h>

#include "lib/base/log.h"
#include "lib/base/text.h"
#include "tools/cli/cluster/exec.h"

#define AGENT_NAMESPACE "kube-system"
#define READER_NAMESPACE "weft-readers"
#define PAGE_SIZE "250"

struct search {
	struct remote *remote;
	const struct cli *cli;
	struct parse_error error;
	size_t listed;
};

static bool is_wanted(const struct cli *cli, const char *node)
{
	bool any = true;

	for (size_t i = 0; i < cli->given_count; i++) {
		if (strcmp(cli->given[i].option->name, "node") != 0)
			continue;
		if (strcmp(cli->given[i].value, node) == 0)
			return true;
		any = false;
	}
	return any && *node;
}

static struct remote_node *find_or_add(struct remote *remote, const char *name)
{
	struct remote_node *nodes, *node;

	for (size_t i = 0; i < remote->count; i++)
		if (strcmp(remote->nodes[i].name, name) == 0)
			return &remote->nodes[i];
	nodes = reallocarray(remote->nodes, remote->count + 1, sizeof(*nodes));
	if (!nodes)
		return NULL;
	remote->nodes = nodes;
	node = &nodes[remote->count++];
	*node = (struct remote_node){
		.remote = remote,
		.name = strdup(name),
		.out = evbuffer_new(),
		.err = evbuffer_new(),
		.exit_status = -1,
		.error = "it has no pod of Weft's",
	};
	return node->name && node->out && node->err ? node : NULL;
}

/* During a rollout a node has two pods. The one that is not leaving wins. */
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
	if (asprintf(&node->exec_path, "/api/v1/namespaces/%s/pods/%s/exec?container=%s", namespace,
		     name, inside) >= 0)
		return 0;
	node->exec_path = NULL;
	return -ENOMEM;
}

static int add_node(struct search *search, const cJSON *node)
{
	const char *name = json_string(node, "metadata.name", "");

	return !is_wanted(search->cli, name) || find_or_add(search->remote, name) ? 0 : -ENOMEM;
}

static int list(struct search *search, const char *path,
		int (*add)(struct search *search, const cJSON *item))
{
	AUTO(free) char *token = strdup("");

	while (token) {
		AUTO(cJSON_Delete) cJSON *page = NULL;
		AUTO(free) char *target = NULL;
		const cJSON *item;
		int error;

		if (asprintf(&target, "%s&limit=" PAGE_SIZE "&continue=%s", path, token) < 0) {
			target = NULL;
			break;
		}
		error = kube_get(search->remote->client, target, &page, &search->error);
		if (error)
			return error;
		cJSON_ArrayForEach(item, json_get(page, "items"))
			if (add(search, item))
				return parse_fail(&search->error, -ENOMEM, 0, "out of memory");
		if (!*json_string(page, "metadata.continue", ""))
			return 0;
		free(token);
		token = text_url_encode(json_string(page, "metadata.continue", ""));
	}
	return parse_fail(&search->error, -ENOMEM, 0, "out of memory");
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
 * Readers' pods come first, since many who may list the agents may not enter them. Other
 * namespaces are never searched: anyone who can make a pod there could pose as an agent.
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

static int compare_nodes(const void *a, const void *b)
{
	return strverscmp(((const struct remote_node *)a)->name,
			  ((const struct remote_node *)b)->name);
}

int remote_open(struct remote **out, struct cli *cli, bool read_only)
{
	const struct kube_options options = { .kubeconfig = cli_value(cli, "kubeconfig"),
					      .context = cli_value(cli, "context") };
	AUTO(remote_close) struct remote *remote = calloc(1, sizeof(*remote));
	struct search search = { .remote = remote, .cli = cli };
	int error;

	if (!remote || !(remote->base = event_base_new()))
		return fail(-ENOMEM, "out of memory");
	error = kube_client_open(&remote->client, remote->base, &options, &search.error);
	if (error)
		return fail(error, "%s", search.error.message);
	error = find_pods(&search, read_only);
	if (error)
		return error;

	/* Only to name the nodes that lack a pod, and only for those who may list nodes. */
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
