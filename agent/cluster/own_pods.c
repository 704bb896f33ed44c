#include "agent/cluster/own_pods.h"

#include <errno.h>

#include "lib/kube/decode/decode.h"

struct own_pods {
	struct watch watch;
	struct watch *all;
	struct store
		*store; /* stays empty, and keeps this watch's lists from sweeping the agent's */
	struct reflector_sink sink;
};

static void ignore(void *context)
{
}

/* The other watch reports a pod that cannot be read. */
static int on_pod(void *context, enum reflector_change change, cJSON *json)
{
	AUTO(kube_object_unref) const struct kube_object *pod = NULL;
	struct own_pods *own = context;
	struct parse_error error;
	int err = kube_decode(&pod, KUBE_POD, json, DECODE_API, &error);

	if (err)
		return err == -EINVAL ? 0 : err;
	if (change == REFLECTOR_DELETED)
		return reflector_offer_deletion(&own->all->reflector, pod);
	return reflector_offer(&own->all->reflector, pod);
}

int own_pods_start(struct own_pods **out, struct watch *all, const char *node)
{
	AUTO(own_pods_stop) struct own_pods *own = calloc(1, sizeof(*own));
	struct watch_options options = all->options;

	if (!own || store_new(&own->store))
		return -ENOMEM;
	own->all = all;
	own->sink = (struct reflector_sink){ ignore, on_pod, own };
	options.store = own->store;
	options.sink = &own->sink;
	options.paused = false;
	options.on_failure = ignore;
	/* A relay's listeners cannot leave, and the API server has an index of each node's pods. */
	options.relay = NULL;
	if (watch_start(&own->watch, KUBE_POD, &options))
		return -ENOMEM;
	watch_select_node(&own->watch, node);
	own->watch.reflector.version = all->reflector.version;
	own->watch.listing = false;
	*out = take(own);
	return 0;
}

void own_pods_stop(struct own_pods *own)
{
	if (!own)
		return;
	watch_stop(&own->watch);
	store_free(own->store);
	free(own);
}
