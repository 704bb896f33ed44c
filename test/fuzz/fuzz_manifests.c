/* Manifests and their selectors, into a store and on through the policy evaluator. */
#include "lib/kube/manifest/manifest.h"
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
	struct manifest workloads = {};
	struct manifest manifest = { .workloads = &workloads };
	const struct manifest *all[] = { &workloads, &manifest };
	struct parse_error error = {};
	struct store *store;

	if (manifest_parse(&manifest, (const char *)data, size, &error))
		assert(*error.message);
	if (store_new(&store) || manifest_apply(store, all, ARRAY_SIZE(all)) < 0)
		abort();
	ask(store, "shop/web");
	ask(store, "svc/shop/web");
	store_free(store);
	manifest_clear(&manifest);
	manifest_clear(&workloads);
	assert(intern_count() == 0);
	return 0;
}
