/* Finds the nodes, and on each the pods in which weft can be run. */
#include <string.h>

#include "tools/cli/cluster/exec.h"
#include "tools/cli/cluster/pod_state.h"

#define AGENT_NAMESPACE "kube-system"
#define READER_NAMESPACE "weft-readers"

/* A pod of Weft's, or with no `json` a Node. */
struct found {
	struct remote_pod pod;
	char *node;
};

struct search {
	struct remote *remote;
	struct parse_error *error;
	ARRAY(, struct found) found;
	bool readers; /* which pods are being listed */
	size_t pod_count, agent_count;
	bool knows_nodes;
	bool agents_refused, nodes_refused;
};

static void pod_destroy(struct remote_pod *pod)
{
	cJSON_Delete(take(pod->json));
	free(take(pod->exec_path));
}

static void forget_pods(struct remote_node *node)
{
	while (node->pods.count)
		pod_destroy(&node->pods.items[--node->pods.count]);
}

static void node_free(struct remote_node *node)
{
	if (!node)
		return;
	fetch_cancel(node->fetch);
	if (node->out)
		evbuffer_free(node->out);
	if (node->err)
		evbuffer_free(node->err);
	if (node->status)
		evbuffer_free(node->status);
	forget_pods(node);
	free(node->pods.items);
	free(node->query);
	free(node->name);
	free(node);
}
DEFINE_AUTO(struct remote_node *, node_free)

void remote_close(struct remote *remote)
{
	if (!remote)
		return;
	hash_clear(&remote->by_name, NULL);
	for (size_t i = 0; i < remote->count; i++)
		node_free(remote->nodes[i]);
	kube_client_close(remote->client);
	if (remote->base)
		event_base_free(remote->base);
	free(remote->nodes);
	free(remote->query);
	free(remote);
}

struct remote_node *remote_find(const struct remote *remote, const char *name)
{
	return hash_find_string(&remote->by_name, name);
}

static struct remote_node *find_or_add(struct remote *remote, const char *name)
{
	AUTO(node_free) struct remote_node *node = NULL;

	if (remote_find(remote, name))
		return remote_find(remote, name);
	node = malloc(sizeof(*node));
	if (!node)
		return NULL;
	*node = (struct remote_node){
		.remote = remote,
		.name = strdup(name),
		.out = evbuffer_new(),
		.err = evbuffer_new(),
		.status = evbuffer_new(),
		.exit_status = -1,
	};
	if (!node->name || !node->out || !node->err || !node->status ||
	    !array_push(remote->nodes, remote->count, node))
		return NULL;
	hash_add_string(&remote->by_name, node, by_name, name);
	return take(node);
}

static bool is_wanted(const struct cli *cli, const char *node)
{
	return cli_flag(cli, "node") ? cli_has_value(cli, "node", node) : *node;
}

static int no_memory(struct parse_error *error)
{
	return parse_fail(error, -ENOMEM, 0, "out of memory");
}

/* Until it is scheduled, a DaemonSet's pod names its node only in its affinity. */
static const char *node_of(const cJSON *pod)
{
	const cJSON *terms = json_get(pod, "spec.affinity.nodeAffinity."
					   "requiredDuringSchedulingIgnoredDuringExecution."
					   "nodeSelectorTerms");
	const cJSON *field =
		cJSON_GetArrayItem(json_get(cJSON_GetArrayItem(terms, 0), "matchFields"), 0);
	const cJSON *name = cJSON_GetArrayItem(json_get(field, "values"), 0);

	return json_string(pod, "spec.nodeName", json_string(name, "", ""));
}

/* A reader's pod has only one. */
static const char *container_of(const cJSON *pod)
{
	const cJSON *containers = json_get(pod, "spec.containers"), *container;

	cJSON_ArrayForEach(container, containers)
		if (strcmp(json_string(container, "name", ""), "agent") == 0)
			return "agent";
	return json_string(cJSON_GetArrayItem(containers, 0), "name", "");
}

static bool copy_pod(struct remote_pod *pod, const cJSON *item)
{
	static const char *const kept[] = { "metadata.namespace", "metadata.name",
					    "metadata.creationTimestamp",
					    "metadata.deletionTimestamp", "status" };
	const char *container = container_of(item);
	AUTO(free) char *namespace = text_url_encode(json_string(item, "metadata.namespace", ""));
	AUTO(free) char *name = text_url_encode(json_string(item, "metadata.name", ""));
	AUTO(free) char *inside = text_url_encode(container);

	pod->json = cJSON_CreateObject();
	if (!cJSON_AddStringToObject(pod->json, "container", container) || !namespace || !name ||
	    !inside)
		return false;
	for (size_t i = 0; i < ARRAY_SIZE(kept); i++)
		if (!json_copy_member(pod->json, item, kept[i]))
			return false;
	if (strcmp(json_string(item, "status.phase", ""), "Running") != 0)
		return true;
	pod->exec_path = text_printf("/api/v1/namespaces/%s/pods/%s/exec?container=%s", namespace,
				     name, inside);
	return pod->exec_path;
}

static struct found *add_found(struct search *search, const char *node)
{
	struct found *found = array_push(search->found.items, search->found.count, {});

	return found && (found->node = strdup(node)) ? found : NULL;
}

static int add_pod(void *context, cJSON *item, struct parse_error *error)
{
	struct search *search = context;
	struct found *found;

	search->pod_count++;
	search->agent_count += !search->readers;
	if (!is_wanted(search->remote->cli, node_of(item)))
		return 0;
	found = add_found(search, node_of(item));
	if (!found || !copy_pod(&found->pod, item))
		return no_memory(error);
	found->pod.is_reader = search->readers;
	return 0;
}

static int add_node(void *search, cJSON *item, struct parse_error *error)
{
	return add_found(search, json_string(item, "metadata.name", "")) ? 0 : no_memory(error);
}

static int list_pods(struct search *search, const char *namespace, bool readers)
{
	AUTO(free) char *encoded = text_url_encode(namespace);
	char path[1024];

	if (!encoded)
		return no_memory(search->error);
	snprintf(path, sizeof(path),
		 "/api/v1/namespaces/%.300s/pods?labelSelector=app.kubernetes.io/name%%3Dweft,"
		 "app.kubernetes.io/component%%3D%s",
		 encoded, readers ? "reader" : "agent");
	search->readers = readers;
	return kube_list(search->remote->client, path, add_pod, search, search->error);
}

/*
 * No other namespace is searched: whoever can create a pod there could pose as an agent. A reader
 * may list neither the agents' pods nor the Nodes, and goes without.
 */
static int search_cluster(struct search *search)
{
	const struct remote *remote = search->remote;
	const char *given = cli_value(remote->cli, "agent-namespace");
	int error = remote->read_only ? list_pods(search, given ?: READER_NAMESPACE, true) : 0;

	if (!remote->agents_refused && (!error || error == -EACCES)) {
		error = list_pods(search, given ?: AGENT_NAMESPACE, false);
		if (!error && given && search->pod_count && !search->agent_count)
			error = list_pods(search, AGENT_NAMESPACE, false);
		search->agents_refused = error == -EACCES;
	}
	if (error && (error != -EACCES || !search->pod_count))
		return error;
	if (remote->nodes_refused || cli_flag(remote->cli, "node"))
		return 0;
	error = kube_list(remote->client, "/api/v1/nodes?labelSelector=kubernetes.io/os!%3Dwindows",
			  add_node, search, search->error);
	search->knows_nodes = !error;
	search->nodes_refused = error == -EACCES;
	return error == -EACCES ? 0 : error;
}

/*
 * Readers' pods come first, because many users who may list the agents' pods may not exec into
 * them. Of two agents' pods the older comes first, since it stays if the rollout fails.
 */
static int rank_of(const struct remote_pod *pod)
{
	return 4 * !json_get(pod_main_status(pod->json), "state.running") +
	       2 * !!json_get(pod->json, "deletionTimestamp") + !pod->is_reader;
}

static int compare_pods(const void *left, const void *right)
{
	const struct remote_pod *a = left, *b = right;

	if (rank_of(a) != rank_of(b))
		return rank_of(a) - rank_of(b);
	return strcmp(json_string(a->json, "creationTimestamp", ""),
		      json_string(b->json, "creationTimestamp", ""));
}

static int adopt(struct remote *remote, struct search *search)
{
	for (size_t i = 0; i < remote->count; i++) {
		forget_pods(remote->nodes[i]);
		remote->nodes[i]->listed = false;
	}
	for (size_t i = 0; i < search->found.count; i++) {
		struct found *found = &search->found.items[i];
		struct remote_node *node = find_or_add(remote, found->node);

		if (!node || (found->pod.json &&
			      !array_push(node->pods.items, node->pods.count, found->pod)))
			return no_memory(search->error);
		found->pod = (struct remote_pod){};
		node->listed = true;
		array_sort(node->pods.items, node->pods.count, compare_pods);
	}
	remote->knows_agents = search->agent_count;
	remote->knows_nodes = search->knows_nodes;
	return 0;
}

static int discover(struct search *search)
{
	int error = search_cluster(search);

	if (!error)
		error = adopt(search->remote, search);
	for (size_t i = 0; i < search->found.count; i++) {
		pod_destroy(&search->found.items[i].pod);
		free(search->found.items[i].node);
	}
	free(search->found.items);
	return error;
}

int remote_refresh(struct remote *remote, struct parse_error *error)
{
	return discover(&(struct search){ .remote = remote, .error = error });
}

/* Puts node2 before node10. */
static int compare_nodes(const void *left, const void *right)
{
	const char *a = (*(struct remote_node *const *)left)->name;
	const char *b = (*(struct remote_node *const *)right)->name;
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

int remote_open(struct remote **out, const struct cli *cli, bool read_only)
{
	const struct kube_options options = { .kubeconfig = cli_value(cli, "kubeconfig"),
					      .context = cli_value(cli, "context") };
	AUTO(remote_close) struct remote *remote = calloc(1, sizeof(*remote));
	struct parse_error cause;
	struct search search = { .remote = remote, .error = &cause };
	int error;

	if (!remote || !(remote->base = event_base_new()) || !(remote->query = strdup("")))
		return fail(-ENOMEM, "out of memory");
	remote->cli = cli;
	remote->read_only = read_only;
	remote->silence_ms = REMOTE_SILENCE_MS;
	error = kube_client_open(&remote->client, remote->base, &options, &cause);
	if (error)
		return fail(error, "%s", cause.message);
	error = discover(&search);
	if (error)
		return fail(error, "cannot list Weft's pods at %s: %s",
			    kube_client_server(remote->client), cause.message);
	if (!search.pod_count)
		return fail(-ENOENT,
			    "Weft has no pods in %s; --agent-namespace names another place",
			    cli_value(cli, "agent-namespace") ?: AGENT_NAMESPACE);

	for (size_t i = 0; i < cli->given_count; i++)
		if (strcmp(cli->given[i].option->name, "node") == 0 &&
		    !find_or_add(remote, cli->given[i].value))
			return fail(-ENOMEM, "out of memory");
	if (!remote->count)
		return fail(-ENOENT, "none of Weft's pods is on a node yet");

	remote->agents_refused = search.agents_refused;
	remote->nodes_refused = search.nodes_refused;
	array_sort(remote->nodes, remote->count, compare_nodes);
	*out = take(remote);
	return 0;
}
