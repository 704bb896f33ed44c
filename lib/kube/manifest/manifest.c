/* Manifests as people write them: several documents, lists, and kinds that are not ours. */
#include "lib/kube/manifest/manifest.h"

#include <errno.h>
#include <string.h>

#include "lib/kube/decode/decode.h"
#include "lib/base/array.h"
#include "lib/base/file.h"

#define LIST_SUFFIX "List"
#define PATH_SHOWN_MAX 80

void manifest_clear(struct manifest *manifest)
{
	for (size_t i = 0; i < manifest->count; i++)
		kube_object_unref(manifest->objects[i]);
	free(manifest->objects);
	*manifest = (struct manifest){};
}

int manifest_add(struct manifest *manifest, const struct kube_object *object)
{
	if (!array_push(manifest->objects, manifest->count, object))
		return -ENOMEM;
	kube_object_ref(object);
	return 0;
}

static int add_object(struct manifest *manifest, enum kube_kind kind, const cJSON *json,
		      struct parse_error *error)
{
	AUTO(kube_object_unref) const struct kube_object *object = NULL;
	int err = kube_decode(&object, kind, json, DECODE_FILE, error);

	if (err || (kind == KUBE_LEASE && !labels_get(&object->labels, KUBE_LEASE_LABEL)))
		return err;
	if (manifest_add(manifest, object))
		return parse_fail(error, -ENOMEM, 0, "out of memory");
	return 0;
}

/* Where a workload keeps its pod template, or NULL for other kinds. */
static const char *template_path(const char *kind)
{
	static const char *const kinds[] = { "Deployment", "StatefulSet",	    "DaemonSet",
					     "ReplicaSet", "ReplicationController", "Job" };

	for (size_t i = 0; i < ARRAY_SIZE(kinds); i++) {
		if (strcmp(kind, kinds[i]) == 0)
			return "spec.template";
	}
	return strcmp(kind, "CronJob") == 0 ? "spec.jobTemplate.spec.template" : NULL;
}

static int add_workload(struct manifest *manifest, const cJSON *json, const char *kind,
			struct parse_error *error)
{
	const cJSON *template = json_get(json, template_path(kind));
	AUTO(cJSON_Delete) cJSON *pod = cJSON_CreateObject();
	cJSON *metadata = cJSON_AddObjectToObject(pod, "metadata");
	cJSON *owners = cJSON_AddArrayToObject(metadata, "ownerReferences");
	cJSON *owner = owners ? cJSON_CreateObject() : NULL;

	if (!cJSON_AddItemToArray(owners, owner) || !cJSON_AddTrueToObject(owner, "controller") ||
	    !cJSON_AddStringToObject(owner, "kind", kind) ||
	    !json_copy_member(owner, json, "metadata.name") ||
	    !json_copy_member(metadata, json, "metadata.name") ||
	    !json_copy_member(metadata, json, "metadata.namespace") ||
	    !json_copy_member(metadata, template, "metadata.labels") ||
	    !json_copy_member(metadata, template, "metadata.annotations") ||
	    !json_copy_member(pod, template, "spec"))
		return parse_fail(error, -ENOMEM, 0, "out of memory");
	if (!template || !json_get(json, "metadata.name"))
		return 0;
	return add_object(manifest, KUBE_POD, pod, error);
}

/* Calico's NetworkPolicy and Knative's Service share only their names with ours. */
static bool is_other_group(const char *api_version, const struct kube_kind_info *kind)
{
	size_t group_length = strcspn(api_version, "/");

	return api_version[group_length] && memchr(api_version, '.', group_length) &&
	       strncmp(api_version, kind->api_version, group_length + 1) != 0;
}

static int add_named_kind(struct manifest *manifest, const cJSON *json, const char *name,
			  const char *api_version, struct parse_error *error)
{
	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		const struct kube_kind_info *info = &kube_kinds[kind];

		if (strcasecmp(name, info->name) != 0 || is_other_group(api_version, info))
			continue;
		if (strcmp(name, info->name) != 0 ||
		    (*api_version && strcmp(api_version, info->api_version) != 0 &&
		     strcmp(api_version, info->other_api_version ?: "") != 0))
			return parse_fail(error, -EINVAL, yaml_line(json),
					  "expected kind %s with apiVersion %s, not %s with %.60s",
					  info->name, info->api_version, name,
					  *api_version ? api_version : "none");
		return add_object(manifest, kind, json, error);
	}
	if (manifest->workloads && template_path(name))
		return add_workload(manifest->workloads, json, name, error);
	return 0;
}

/* The items of a typed list, such as a PodList, may leave out their kind and version. */
static int add_document(struct manifest *manifest, const cJSON *json, const char *kind,
			const char *api_version, struct parse_error *error)
{
	const cJSON *items = cJSON_IsArray(json) ? json : json_get(json, "items");
	AUTO(free) char *item_kind = NULL;
	const cJSON *item;
	size_t length;

	if (cJSON_IsNull(json) || (cJSON_IsObject(json) && !json->child))
		return 0;
	if (!cJSON_IsObject(json) && !cJSON_IsArray(json))
		return parse_fail(error, -EINVAL, yaml_line(json),
				  "expected a Kubernetes object, not %s", json_type_name(json));
	kind = cJSON_IsArray(json) ? LIST_SUFFIX : json_string(json, "kind", kind);
	api_version = json_string(json, "apiVersion", api_version);
	if (!*kind)
		return parse_fail(error, -EINVAL, yaml_line(json), "\"kind\" is missing");
	/* As an unknown kind, it would be skipped with all its items. */
	if (strcasecmp(kind, LIST_SUFFIX) == 0 && strcmp(kind, LIST_SUFFIX) != 0)
		return parse_fail(error, -EINVAL, yaml_line(json), "expected kind List, not %s",
				  kind);

	length = strlen(kind) - strlen(LIST_SUFFIX);
	if (!items || length > strlen(kind) || strcmp(kind + length, LIST_SUFFIX) != 0)
		return add_named_kind(manifest, json, kind, api_version, error);
	if (!cJSON_IsArray(items))
		return parse_fail(error, -EINVAL, yaml_line(items),
				  "items: expected a list, not %s", json_type_name(items));
	item_kind = strndup(kind, length);
	if (!item_kind)
		return parse_fail(error, -ENOMEM, 0, "out of memory");
	cJSON_ArrayForEach(item, items) {
		int err = add_document(manifest, item, item_kind, length ? api_version : "", error);

		if (err)
			return err;
	}
	return 0;
}

int manifest_parse_next(struct manifest *manifest, struct yaml_reader *reader,
			struct parse_error *error)
{
	AUTO(cJSON_Delete) cJSON *document = NULL;
	int result = yaml_reader_next(reader, &document, error);

	if (result <= 0)
		return result;
	return add_document(manifest, document, "", "", error) ?: 1;
}

int manifest_parse(struct manifest *manifest, const char *text, size_t size,
		   struct parse_error *error)
{
	AUTO(yaml_reader_free) struct yaml_reader *reader = NULL;
	int result = yaml_reader_new(&reader, text, size, error);

	if (result)
		return result;
	do {
		result = manifest_parse_next(manifest, reader, error);
	} while (result > 0);
	return result;
}

int manifest_read_text(const char *path, char **text, size_t *size, struct parse_error *error)
{
	int err = file_read(path, YAML_MAX_BYTES, text, size);

	if (err == -EFBIG)
		return parse_fail(error, err, 0, "larger than %u MiB", YAML_MAX_BYTES >> 20);
	return err ? parse_fail(error, err, 0, "%s", strerror(-err)) : 0;
}

int manifest_locate_error(struct parse_error *error, int code, const char *path)
{
	size_t cut = strlen(path) > PATH_SHOWN_MAX ? strlen(path) - PATH_SHOWN_MAX : 0;
	const char *dots = cut ? "..." : "";

	if (!error)
		return code;
	if (!error->line)
		return parse_fail(error, code, 0, "%s%s: %s", dots, path + cut, error->message);
	return parse_fail(error, code, error->line, "%s%s:%u: %s", dots, path + cut, error->line,
			  error->message);
}

bool manifest_is_named(const char *name)
{
	const char *suffix = strrchr(name, '.');

	return name[0] != '.' && suffix &&
	       (!strcasecmp(suffix, ".yaml") || !strcasecmp(suffix, ".yml") ||
		!strcasecmp(suffix, ".json"));
}

static int is_manifest(const struct dirent *entry)
{
	return entry->d_type != DT_DIR && manifest_is_named(entry->d_name);
}

static int compare_names(const struct dirent **a, const struct dirent **b)
{
	return strcmp((*a)->d_name, (*b)->d_name);
}

int manifest_list_folder(const char *path, struct dirent ***out)
{
	int count = scandir(path, out, is_manifest, compare_names);

	return count < 0 ? -errno : count;
}
