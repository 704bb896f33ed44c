#include <errno.h>
#include <netinet/in.h>
#include <string.h>
#include <utlist.h>

#include "lib/base/addr.h"
#include "lib/base/log.h"
#include "lib/flow/aggregate/observations.h"

#define LABELS_MAX 256

struct sighting_key {
	struct tuple tuple;
	uint32_t proto;
};

/* All that the nodes at both ends have said about one connection. */
struct sighting {
	struct sighting_key key;
	struct peer *ends[2];
	bool local[2];
	bool passed, stopped, answered, exempt;
	struct sighting *next;
	UT_hash_handle hh;
};

/* These differ between a workload's pods, or change when it is rolled out. */
static const char *const passing_labels[] = {
	"pod-template-hash",
	"pod-template-generation",
	"controller-revision-hash",
	"controller-uid",
	"job-name",
	"rollouts-pod-template-hash",
	"statefulset.kubernetes.io/pod-name",
	"apps.kubernetes.io/pod-index",
	"batch.kubernetes.io/controller-uid",
	"batch.kubernetes.io/job-name",
	"batch.kubernetes.io/job-completion-index",
	"app.kubernetes.io/version",
	"helm.sh/chart",
	"topology.kubernetes.io/region",
	"topology.kubernetes.io/zone",
	NULL,
};

static struct flow_name *lasting_name(const struct flow_name *pod)
{
	const char *items[2 * LABELS_MAX];
	struct name_spec spec = {
		.kind = NAME_POD,
		.namespace = pod->namespace,
		.name = *pod->workload ? pod->workload : pod->name,
		.items = items,
	};

	for (size_t i = 0; i + 1 < pod->item_count && spec.item_count < ARRAY_SIZE(items); i += 2) {
		if (flow_word_index(passing_labels, pod->items[i]) >= 0)
			continue;
		items[spec.item_count++] = pod->items[i];
		items[spec.item_count++] = pod->items[i + 1];
	}
	return flow_name_new(&spec);
}

static char *key_of(const struct flow_name *pods, const struct ip_addr *addr)
{
	char *key = NULL;
	size_t size;
	FILE *text = open_memstream(&key, &size);

	if (!text)
		return NULL;
	fprintf(text, pods ? "%s" : "~%s", pods ? pods->namespace : addr_text(addr));
	for (size_t i = 0; pods && i < pods->item_count; i++)
		fprintf(text, "\n%s", pods->items[i]);
	if (fclose(text))
		free(take(key));
	return key;
}

static struct peer *peer_of(struct observations *observations, struct flow_name *name,
			    const struct ip_addr *addr)
{
	bool is_pod = flow_name_kind(name) == NAME_POD && *name->namespace;
	AUTO(flow_name_unref)
	struct flow_name *own = is_pod ? lasting_name(name) : flow_name_ref(name);
	AUTO(free) char *key = is_pod && !own ? NULL : key_of(is_pod ? own : NULL, addr);
	struct peer *peer;

	if (!key)
		return NULL;
	HASH_FIND_STR(observations->peers, key, peer);
	if (!peer) {
		peer = calloc(1, sizeof(*peer) + strlen(key) + 1);
		if (!peer)
			return NULL;
		memcpy(peer->key, key, strlen(key));
		if (!is_pod)
			peer->addr = *addr;
		HASH_ADD_KEYPTR(hh, observations->peers, peer->key, strlen(peer->key), peer);
	}
	if (!peer->name)
		peer->name = take(own);
	return peer;
}

static bool contradicts(const struct peer *known, const struct peer *seen)
{
	return known != seen && peer_is_pods(known) && peer_is_pods(seen);
}

static struct sighting *sighting_of(struct observations *observations, const struct flow *flow,
				    struct peer *const ends[2])
{
	const struct sighting_key key = { flow->tuple, flow->proto };
	struct sighting *sighting;

	HASH_FIND(hh, observations->by_tuple, &key, sizeof(key), sighting);
	if (sighting && !contradicts(sighting->ends[0], ends[0]) &&
	    !contradicts(sighting->ends[1], ends[1]))
		return sighting;
	if (sighting)
		HASH_DEL(observations->by_tuple, sighting);
	sighting = calloc(1, sizeof(*sighting));
	if (!sighting)
		return NULL;
	*sighting = (struct sighting){ .key = key, .ends = { ends[0], ends[1] } };
	HASH_ADD(hh, observations->by_tuple, key, sizeof(key), sighting);
	LL_PREPEND(observations->sightings, sighting);
	return sighting;
}

static void note(struct sighting *sighting, const struct flow *flow, struct peer *const ends[2])
{
	bool dropped = flow->event == EVENT_DROP, ingress = flow->flags & FLOW_INGRESS;
	const bool local[2] = { !ingress, dropped ? ingress : flow->via == VIA_POD };

	/* A node may see a new pod's packets before it has heard of the pod. */
	for (size_t i = 0; i < 2; i++) {
		if (peer_is_pods(ends[i]))
			sighting->ends[i] = ends[i];
		sighting->local[i] |= local[i];
	}
	sighting->passed |= !dropped;
	sighting->answered |= flow->packets[1] > 0;
	sighting->stopped |= dropped || (flow->event == EVENT_END && flow->proto == IPPROTO_TCP &&
					 flow->reason == END_UNANSWERED);
	sighting->exempt |= flow_name_kind(flow->names[FLOW_SOURCE]) == NAME_HOST && local[1];
}

int observations_add(const struct feed_record *record, void *context)
{
	struct observations *observations = context;
	const struct flow *flow = &record->flow;
	struct sighting *sighting = NULL;
	struct peer *ends[2];

	if (flow->event == EVENT_DNS || flow->flags & FLOW_REPLY ||
	    addr_is_unset(&flow->tuple.saddr) || addr_is_unset(&flow->tuple.daddr))
		return 0;
	if (!observations->begin_ns || flow->time_ns < observations->begin_ns)
		observations->begin_ns = flow->time_ns;
	if (flow->time_ns > observations->end_ns)
		observations->end_ns = flow->time_ns;

	ends[0] = peer_of(observations, flow->names[FLOW_SOURCE], &flow->tuple.saddr);
	ends[1] = peer_of(observations, flow->names[FLOW_DESTINATION], &flow->tuple.daddr);
	if (ends[0] && ends[1])
		sighting = sighting_of(observations, flow, ends);
	if (!sighting)
		return fail(-ENOMEM, "out of memory");
	note(sighting, flow, ends);
	return 0;
}

static int compare_peers(const struct peer *a, const struct peer *b)
{
	return a == b ? 0 : strcmp(a->key, b->key);
}

static int compare_allowances(const void *left, const void *right)
{
	const struct allowance *a = left, *b = right;

	return compare_peers(a->subject, b->subject) ?:
		       a->egress - b->egress ?:
		       compare_peers(a->peer, b->peer) ?: a->port - b->port ?: a->proto - b->proto;
}

static void allow(struct observations *observations, const struct sighting *sighting)
{
	uint32_t proto = sighting->key.proto;

	if (!sighting->passed || (sighting->stopped && !sighting->answered) || sighting->exempt)
		return;
	if (proto != IPPROTO_TCP && proto != IPPROTO_UDP && proto != IPPROTO_SCTP) {
		observations->inexpressible++;
		return;
	}
	for (size_t i = 0; i < 2 && sighting->key.tuple.dport; i++) {
		/* A remote end counts too, since its peer may have other pods on this node. */
		if (!sighting->ends[i]->is_subject)
			continue;
		observations->allowances[observations->allowance_count++] = (struct allowance){
			.subject = sighting->ends[i],
			.peer = sighting->ends[!i],
			.egress = i == 0,
			.proto = proto,
			.port = ntohs(sighting->key.tuple.dport),
		};
	}
}

int observations_conclude(struct observations *observations)
{
	const struct sighting *sighting;
	struct allowance *all;
	size_t count = 0, kept = 0;

	LL_FOREACH(observations->sightings, sighting) {
		count++;
		for (size_t i = 0; i < 2; i++)
			sighting->ends[i]->is_subject |=
				sighting->local[i] && peer_is_pods(sighting->ends[i]);
	}
	all = observations->allowances = calloc(2 * count + 1, sizeof(*all));
	if (!all)
		return fail(-ENOMEM, "out of memory");
	LL_FOREACH(observations->sightings, sighting)
		allow(observations, sighting);

	qsort(all, observations->allowance_count, sizeof(*all), compare_allowances);
	for (size_t i = 0; i < observations->allowance_count; i++)
		if (!kept || compare_allowances(&all[kept - 1], &all[i]))
			all[kept++] = all[i];
	observations->allowance_count = kept;
	HASH_SORT(observations->peers, compare_peers);
	return 0;
}

void observations_destroy(struct observations *observations)
{
	struct sighting *sighting, *next_sighting;
	struct peer *peer, *next_peer;

	HASH_CLEAR(hh, observations->by_tuple);
	LL_FOREACH_SAFE(observations->sightings, sighting, next_sighting)
		free(sighting);
	peer = observations->peers;
	HASH_CLEAR(hh, observations->peers);
	for (; peer; peer = next_peer) {
		next_peer = peer->hh.next;
		flow_name_unref(peer->name);
		free(peer);
	}
	free(observations->allowances);
}
