#include "tools/cli/suggest/inventory.h"

#include <string.h>

#include "lib/kube/decode/decode.h"
#include "lib/kube/manifest/files.h"
#include "tools/cli/cluster/objects.h"

/* Isolating the system's pods can take a cluster down, so they must be asked for by name. */
bool policies_are_wanted(const struct cli *cli, const char *namespace)
{
	if (cli_flag(cli, "namespace"))
		return cli_has_value(cli, "namespace", namespace);
	return strcmp(namespace, "kube-system") != 0;
}

static int add_slice(struct inventory *inventory, const cJSON *json, struct parse_error *error)
{
	AUTO(kube_object_unref) const struct kube_object *object = NULL;
	int err = kube_decode(&object, KUBE_SLICE, json, DECODE_API, error);
	const struct kube_slice *slice = kube_as_slice(object);

	if (err || strcmp(object->namespace, "default") != 0 ||
	    strcmp(slice->service, "kubernetes") != 0 || !slice->port_count)
		return err;
	for (size_t i = 0; i < slice->endpoint_count; i++) {
		if (observations_add_api_server(inventory->observations, &slice->endpoints[i].addr,
						slice->ports[0].port))
			return parse_fail(error, -ENOMEM, 0, "out of memory");
	}
	return 0;
}

static int add_object(void *context, const struct manifest_document *object,
		      struct parse_error *error)
{
	struct inventory *inventory = context;

	if (strcmp(object->kind, kube_kinds[KUBE_SLICE].name) == 0)
		return add_slice(inventory, object->json, error);
	return workloads_add_object(&inventory->workloads, object, error);
}

int inventory_read_files(struct inventory *inventory, const struct cli *cli)
{
	struct parse_error error;

	for (size_t i = 0; i < cli->given_count; i++) {
		if (strcmp(cli->given[i].option->name, "workloads") != 0)
			continue;
		if (manifest_visit_path(cli->given[i].value, add_object, inventory, &error))
			return fail(-EINVAL, "%s", error.message);
		inventory->from_files = true;
	}
	return 0;
}

/* A user may be allowed to list some of the kinds, and those are worth having. */
static int read_namespace(struct object_reader *reader, const char *namespace)
{
	int result = object_reader_list(reader, KUBE_POD, namespace);

	for (int kind = 0; kind < WORKLOAD_KIND_COUNT && (!result || result == -EACCES); kind++) {
		int err = object_reader_list_workloads(reader, kind, namespace);

		result = err ? err : result;
	}
	return result;
}

static int skip_object(void *context, const struct manifest_document *object,
		       struct parse_error *error)
{
	return 0;
}

int inventory_check_access(const struct cli *cli)
{
	AUTO(object_reader_close) struct object_reader reader = { .visit = skip_object };
	int err;

	if (cli_flag(cli, "workloads") || cli_flag(cli, "guess-selectors"))
		return 0;
	if (!cli->cluster)
		return cli_usage_error(cli,
				       "flows do not show whom a selector admits: " UNREAD_REMEDY);
	if (!cli_flag(cli, "for") && !cli_flag(cli, "follow"))
		return 0;
	err = object_reader_open(&reader, cli);
	if (err)
		return err;
	for (size_t i = 0; i < cli->given_count && !err; i++)
		if (strcmp(cli->given[i].option->name, "namespace") == 0)
			err = read_namespace(&reader, cli->given[i].value);
	if (!cli_flag(cli, "namespace"))
		err = object_reader_list_workloads(&reader, WORKLOAD_CRON_JOB, NULL);
	if (err == -EACCES)
		return fail(err, "%s. Name your namespaces with -n, and " UNREAD_REMEDY,
			    reader.error.message);
	return err ? fail(err, "%s", reader.error.message) : 0;
}

static int compare_strings(const void *left, const void *right)
{
	return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static const char *namespace_of(const struct observed_peer *peer)
{
	return peer_is_pods(peer) ? peer->name->namespace : NULL;
}

/* Finds the namespaces of the pods that get policies, and of their peers. */
static int find_namespaces(const struct observations *observations, const struct cli *cli,
			   const char ***out, size_t *count)
{
	for (size_t i = 0; i < observations->connections.count; i++) {
		struct observed_peer *const *ends = observations->connections.items[i]->ends;
		const char *from = namespace_of(ends[0]), *to = namespace_of(ends[1]);

		if (!(from && policies_are_wanted(cli, from)) &&
		    !(to && policies_are_wanted(cli, to)))
			continue;
		if ((from && !array_push(*out, *count, from)) ||
		    (to && !array_push(*out, *count, to)))
			return fail(-ENOMEM, "out of memory");
	}
	array_sort_unique(*out, *count, compare_strings);
	return 0;
}

int inventory_read_namespaces(struct inventory *inventory, const struct cli *cli,
			      const char *const *namespaces, size_t count)
{
	AUTO(object_reader_close)
	struct object_reader reader = { .visit = add_object, .context = inventory };
	int err = object_reader_open(&reader, cli);

	if (err)
		return err;
	for (size_t i = 0; namespaces && i < count; i++) {
		err = read_namespace(&reader, namespaces[i]);
		if (err && err != -EACCES)
			return fail(err, "%s", reader.error.message);
		if (err)
			log_warn("cannot read the workloads of %s: %s", namespaces[i],
				 reader.error.message);
		else if (!array_push(inventory->listed.items, inventory->listed.count,
				     namespaces[i]))
			return fail(-ENOMEM, "out of memory");
	}
	/* Without these, the API server is still known by the flows through its Service. */
	err = object_reader_list(&reader, KUBE_SLICE, "default");
	return err && err != -EACCES ? fail(err, "%s", reader.error.message) : 0;
}

/* Exported flows may be read far from any cluster. */
int inventory_read_cluster(struct inventory *inventory, const struct cli *cli)
{
	AUTO(free) const char **namespaces = NULL;
	size_t count = 0;
	int err = find_namespaces(inventory->observations, cli, &namespaces, &count);

	if (!err)
		err = inventory_read_namespaces(inventory, cli, namespaces, count);

	/* What a workload did before it was deleted must not open a door for its labels. */
	hash_for_each(struct observed_peer, peer, &inventory->observations->peers)
		peer->must_exist = peer_is_pods(peer) && !peer->is_recent &&
				   inventory_has_listed(inventory, peer->name->namespace);
	return cli_flag(cli, "input-file") ? 0 : err;
}

bool inventory_has_listed(const struct inventory *inventory, const char *namespace)
{
	return inventory->listed.count &&
	       bsearch(&namespace, inventory->listed.items, inventory->listed.count,
		       sizeof(*inventory->listed.items), compare_strings);
}

/* Files that lack a workload which had traffic are not the whole of its namespace. */
bool inventory_covers(const struct inventory *inventory, const struct workload *workload)
{
	return inventory->from_files ? workload->declared
				     : inventory_has_listed(inventory, workload->namespace);
}

void inventory_destroy(struct inventory *inventory)
{
	workloads_destroy(&inventory->workloads);
	free(inventory->listed.items);
}
