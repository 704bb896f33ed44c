#include "tools/cli/cluster/objects.h"

#include <event2/event.h>
#include <string.h>

int object_reader_open(struct object_reader *reader, const struct cli *cli)
{
	const struct kube_options options = { .kubeconfig = cli_value(cli, "kubeconfig"),
					      .context = cli_value(cli, "context") };
	int err;

	reader->base = event_base_new();
	if (!reader->base)
		return fail(-ENOMEM, "out of memory");
	err = kube_client_open(&reader->client, reader->base, &options, &reader->error);
	return err ? fail(err, "%s", reader->error.message) : 0;
}

void auto_object_reader_close(struct object_reader *reader)
{
	kube_client_close(reader->client);
	if (reader->base)
		event_base_free(reader->base);
}

static int visit_item(void *context, cJSON *item, struct parse_error *error)
{
	struct object_reader *reader = context;

	reader->current.json = item;
	return reader->visit(reader->context, &reader->current, error);
}

static int list(struct object_reader *reader, const char *kind, const char *api_version,
		const char *resource, const char *namespace)
{
	AUTO(free) char *encoded = text_url_encode(namespace ?: "");
	AUTO(free) char *path = NULL;
	struct parse_error cause;
	int err;

	if (encoded)
		path = text_printf("/%s/%s%s%s/%s", strchr(api_version, '/') ? "apis" : "api",
				   api_version, namespace ? "/namespaces/" : "", encoded, resource);
	if (!path)
		return parse_fail(&reader->error, -ENOMEM, 0, "out of memory");
	reader->current = (struct manifest_document){ NULL, kind, api_version, "the cluster" };
	err = kube_list(reader->client, path, visit_item, reader, &cause);
	if (err)
		return parse_fail(&reader->error, err, 0, "cannot list %s: %s", resource,
				  cause.message);
	return 0;
}

int object_reader_list(struct object_reader *reader, enum kube_kind kind, const char *namespace)
{
	const struct kube_kind_info *info = &kube_kinds[kind];
	int err = list(reader, info->name, info->api_version, info->resource, namespace);

	if (err != -ENOENT || !info->other_api_version)
		return err;
	err = list(reader, info->name, info->other_api_version, info->resource, namespace);
	return err == -ENOENT ? 0 : err;
}

int object_reader_list_workloads(struct object_reader *reader, enum workload_kind kind,
				 const char *namespace)
{
	const struct workload_kind_info *info = &workload_kinds[kind];

	return list(reader, info->name, info->api_version, info->resource, namespace);
}
