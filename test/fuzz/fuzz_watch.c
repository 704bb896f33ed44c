/* Lists and watch streams of every kind. The store must not depend on how they are cut. */
#include <string.h>

#include "lib/kube/watch/reflector.h"
#include "lib/base/intern.h"
#include "test/fuzz/fuzz.h"

static struct store *feed(enum kube_kind kind, bool list, const char *data, size_t size,
			  size_t step)
{
	struct reflector reflector = { .kind = kind };
	AUTO(free) char *next_page = NULL;
	int err = store_new(&reflector.store);

	if (list)
		reflector_begin_page(&reflector);
	else
		reflector_begin_watch(&reflector);
	for (size_t at = 0; !err && at < size; at += step)
		err = reflector_feed(&reflector, data + at, step < size - at ? step : size - at);
	if (!err && list)
		reflector_end_page(&reflector, &next_page);
	reflector_clear(&reflector);
	return reflector.store;
}

static void compare(enum kube_kind kind, bool list, const char *data, size_t size)
{
	AUTO(store_free) struct store *whole = feed(kind, list, data, size, size);
	AUTO(store_free) struct store *cut = feed(kind, list, data, size, size % 13 + 1);

	assert(store_count(whole, kind) == store_count(cut, kind));
	for (const struct kube_object *o = store_first(whole, kind); o; o = store_next(o))
		assert(kube_object_equal(o, store_get(cut, kind, o->namespace, o->name)));
}

/* The input names its kind, so that seeds stay valid as kinds are added. */
int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
	bool list = memmem(data, size, "\"items\"", strlen("\"items\""));

	for (enum kube_kind kind = 0; kind < KUBE_KIND_COUNT; kind++)
		if (memmem(data, size, kube_kinds[kind].name, strlen(kube_kinds[kind].name)))
			compare(kind, list, (const char *)data, size);
	assert(intern_count() == 0);
	return 0;
}
