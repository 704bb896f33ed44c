/* Manifests as people write them: several documents, lists, and kinds that are not ours. */
#include "lib/kube/manifest/manifest.h"

#include <errno.h>
#include <string.h>

#include "lib/kube/decode/decode.h"
#include "lib/kube/manifest/other_kinds.h"
#include "lib/kube/manifest/workload.h"
#include "lib/base/array.h"
#include "lib/base/file.h"

#define LIST_SUFFIX "List"
#define PATH_SHOWN_MAX 80

struct visit {
	manifest_visitor *call;
	void *context;
	const char *file;
};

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

int manifest_add_json(struct manifest *manifest, enum kube_kind kind, const cJSON *json,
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

int manifest_kind(const struct manifest_document *document, struct parse_error *error)
{
	const char *name = document->kind, *api_version = document->api_version;

	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++) {
		const struct kube_kind_info *info = &kube_kinds[kind];

		if (strcasecmp(name, info->name) != 0 ||
		    manifest_is_other_group(api_version, info->api_version))
			continue;
		if (strcmp(name, info->name) != 0 ||
		    (*api_version && strcmp(api_version, info->api_version) != 0 &&
		     strcmp(api_version, info->other_api_version ?: "") != 0))
			return parse_fail(error, -EINVAL, yaml_line(document->json),
					  "expected kind %s with apiVersion %s, not %s with %.60s",
					  info->name, info->api_version, name,
					  *api_version ? api_version : "none");
		return kind;
	}
	return -ENOENT;
}

int manifest_workload_kind(const struct manifest_document *document)
{
	int kind = workload_kind_named(document->kind);

	return kind >= 0 && strcmp(document->kind, workload_kinds[kind].name) == 0 ? kind : -1;
}

static int add_if_used(void *manifest, const struct manifest_document *document,
		       struct parse_error *error)
{
	int kind = manifest_kind(document, error);

	if (kind == -ENOENT && manifest_workload_kind(document) < 0)
		return other_kind_check_spelling(document, error);
	if (kind < 0)
		return kind == -ENOENT ? 0 : kind;
	return manifest_add_json(manifest, kind, document->json, error);
}

/* The items of a typed list, such as a PodList, may leave out their kind and version. */
static int visit_document(const struct visit *visit, cJSON *json, const char *kind,
			  const char *api_version, struct parse_error *error)
{
	const cJSON *items = cJSON_IsArray(json) ? json : json_get(json, "items");
	AUTO(free) char *item_kind = NULL;
	cJSON *item;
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
		return visit->call(
			visit->context,
			&(struct manifest_document){ json, kind, api_version, visit->file }, error);
	if (!cJSON_IsArray(items))
		return parse_fail(error, -EINVAL, yaml_line(items),
				  "items: expected a list, not %s", json_type_name(items));
	item_kind = strndup(kind, length);
	if (!item_kind)
		return parse_fail(error, -ENOMEM, 0, "out of memory");
	cJSON_ArrayForEach(item, items) {
		int err = visit_document(visit, item, item_kind, length ? api_version : "", error);

		if (err)
			return err;
	}
	return 0;
}

static int visit_next(const struct visit *visit, struct yaml_reader *reader,
		      struct parse_error *error)
{
	AUTO(cJSON_Delete) cJSON *document = NULL;
	int result = yaml_reader_next(reader, &document, error);

	if (result <= 0)
		return result;
	result = visit_document(visit, document, "", "", error);
	return result ? result : 1;
}

int manifest_visit_text(const char *file, const char *text, size_t size, manifest_visitor *visit,
			void *context, struct parse_error *error)
{
	AUTO(yaml_reader_free) struct yaml_reader *reader = NULL;
	int result = yaml_reader_new(&reader, text, size, error);

	if (result)
		return result;
	do {
		result = visit_next(&(struct visit){ visit, context, file }, reader, error);
	} while (result > 0);
	return result;
}

int manifest_parse_next(struct manifest *manifest, struct yaml_reader *reader,
			struct parse_error *error)
{
	return visit_next(&(struct visit){ add_if_used, manifest, "" }, reader, error);
}

int manifest_parse(struct manifest *manifest, const char *text, size_t size,
		   struct parse_error *error)
{
	return manifest_visit_text("", text, size, add_if_used, manifest, error);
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
