/* The objects in manifest text, and putting those of several manifests into a store. */
#pragma once

#include <dirent.h>

#include "lib/kube/manifest/document.h"
#include "lib/kube/store/store.h"
#include "lib/config/yaml.h"

/* All zeroes is an empty one. */
struct manifest {
	const struct kube_object **objects;
	size_t count;
};

typedef int manifest_visitor(void *context, const struct manifest_document *document,
			     struct parse_error *error);

/* Calls `visit` for every object in the text, until that fails. */
int manifest_visit_text(const char *file, const char *text, size_t size, manifest_visitor *visit,
			void *context, struct parse_error *error);

/* Returns its enum kube_kind, -ENOENT for another kind, or -EINVAL for a wrong case or version. */
int manifest_kind(const struct manifest_document *document, struct parse_error *error);
/* Returns its enum workload_kind, or -1. */
int manifest_workload_kind(const struct manifest_document *document);

/* Appends every object of a kind that the agent uses. On failure some may have been appended. */
int manifest_parse(struct manifest *manifest, const char *text, size_t size,
		   struct parse_error *error);
/* The same for one document. Returns 1, or 0 at the end of the text, or a negative errno. */
int manifest_parse_next(struct manifest *manifest, struct yaml_reader *reader,
			struct parse_error *error);
/* Decodes one object that the YAML reader made, and appends it. */
int manifest_add_json(struct manifest *manifest, enum kube_kind kind, const cJSON *json,
		      struct parse_error *error);
/* Takes its own reference. */
int manifest_add(struct manifest *manifest, const struct kube_object *object);
void manifest_clear(struct manifest *manifest);

/* Reads a file of up to YAML_MAX_BYTES, with the reason for a failure in `error`. */
int manifest_read_text(const char *path, char **text, size_t *size, struct parse_error *error);

/* Puts "PATH:LINE: " before the message. Returns `code`. */
int manifest_locate_error(struct parse_error *error, int code, const char *path);

/* Whether a file of this name in a folder is read. */
bool manifest_is_named(const char *name);

/* As scandir(), for a folder's manifests in byte order. Returns the count or a negative errno. */
int manifest_list_folder(const char *path, struct dirent ***out);

/*
 * Makes the store hold these objects, the Namespaces that they imply, and nothing else; then marks
 * it synced and flushes it. Of two objects with one name the later wins.
 */
int manifest_apply(struct store *store, const struct manifest *const *manifests, size_t count);

/*
 * Exchanges some of the objects that were applied, at a cost that does not depend on the others.
 * If it returns false, as when a name is defined twice, manifest_apply() must finish the work.
 */
bool manifest_replace(struct store *store, const struct manifest *old, const struct manifest *new);
