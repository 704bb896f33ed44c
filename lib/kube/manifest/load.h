/*
 * Works out what a cluster would hold if manifests were applied to it, with no event loop: for
 * weft explain and for tests. The cluster is empty unless its objects are added too.
 */
#pragma once

#include "lib/base/hash_index.h"
#include "lib/kube/manifest/manifest.h"

/* All zeroes is an empty one. */
struct loader {
	const char *namespace; /* of objects that name none; NULL means "default" */
	cJSON *notes;	       /* a list of sentences on what was left out, or NULL */

	/* The files' objects by "KIND/NAMESPACE/NAME", and the namespaces whose pods they change.
	 */
	struct hash_index documents, changed_namespaces;

	/* The later ones override the earlier. */
	struct manifest template_pods, live, defined;
};

/*
 * A manifest_visitor, whose context is the loader. A workload stands for its pods. A kind that
 * looks misspelt is an error, and a kind of policy that Weft does not enforce gets a note.
 */
int loader_add_document(void *context, const struct manifest_document *document,
			struct parse_error *error);

/* The same for an object as the API server gave it. These must come after all the files. */
int loader_add_live(void *context, const struct manifest_document *object,
		    struct parse_error *error);

/* Returns false if memory ran out. */
bool loader_note(struct loader *loader, const char *format, ...) PRINTF(2, 3);

/* Makes the store hold these objects and the Namespaces that they imply, synced and flushed. */
int loader_fill(struct loader *loader, struct store *store, struct parse_error *error);

void loader_clear(struct loader *loader);

static inline void auto_loader_clear(struct loader *loader)
{
	loader_clear(loader);
}

/* All of the above for paths as manifest_visit_path() takes them. */
int store_load_paths(struct store *store, const char *const *paths, size_t count,
		     struct parse_error *error);

/* Adds or replaces the objects in `text`, then flushes. Implies nothing and syncs nothing. */
int store_load_text(struct store *store, const char *text, struct parse_error *error);
