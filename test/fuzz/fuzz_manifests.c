/* Manifests and their selectors, into a store and on through the policy evaluator. */
#include "lib/kube/manifest/load.h"
#include "lib/policy/explain.h"
#include "lib/base/intern.h"
#include "test/fuzz/fuzz.h"

static void ask(const struct store *store, const char *to)
{
	struct explain_query query = { .store = store,
				       .settings = &(struct policy_settings){},
				       .from = "shop/client",
				       .to = to,
				       .port = "80" };
	AUTO(cJSON_Delete) cJSON *answer = NULL;
	struct parse_error error;

	explain(&query, &answer, &error);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	struct loader loader = {};
	struct parse_error error = {};
	struct store *store;

	if (manifest_visit_text("", (const char *)data, size, loader_add_document, &loader, &error))
		assert(*error.message);
	if (store_new(&store) || loader_fill(&loader, store, &error))
		abort();
	ask(store, "shop/web");
	ask(store, "svc/shop/web");
	store_free(store);
	loader_clear(&loader);
	assert(intern_count() == 0);
	return 0;
}
