/*
 * What needs the agent's word: giving a surplus back as lib/azure/release.h describes, and helping
 * pods whose addresses have gone from the NIC.
 */
#include <errno.h>
#include <string.h>
#include <sys/param.h>

#include "controller/node.h"
#include "lib/base/log.h"
#include "lib/base/text.h"

/* How long Azure may fail to answer for a lost address before its pod is given up. */
#define LOSS_PATIENCE_MS 120000
#define LOSS_RECHECK_MS 30000

static const struct kube_lease *lease_of(const struct node *node)
{
	const struct nodes_options *options = node->nodes->options;
	const struct kube_lease *lease =
		vnet_lease_find(options->store, options->session->namespace, node->name);

	return lease && strcmp(lease->holder, node->name) == 0 ? lease : NULL;
}

static struct release answer_of(const struct node *node)
{
	const struct kube_lease *lease = lease_of(node);

	return release_read(lease ? &lease->meta : NULL);
}

struct release node_request(const struct node *node)
{
	struct release shown = release_read(&node->object->meta);

	if (node->request_id)
		return (struct release){ node->request_id, node->requested };
	return answer_of(node).id > shown.id ? answer_of(node) : shown;
}

/* An answer to another leader's request does not count, since that leader may have withdrawn it. */
static bool is_answered(const struct node *node)
{
	return node->request_id && answer_of(node).id == node->request_id;
}

/* The pod's IPv4 address, or "" if it needs none. */
static const char *address_of(const struct kube_pod *pod, char out[ADDR_TEXT_SIZE])
{
	if (!kube_pod_holds_addresses(pod) || addr_is_unset(&pod->ip[FAMILY_V4]))
		return "";
	return addr_format(out, &pod->ip[FAMILY_V4]);
}

/* A kubelet chooses its providerID, and must not give away another node's addresses by that. */
static bool shares_machine(const struct node *node)
{
	for (const struct node *other = node->nodes->list; other; other = other->next) {
		if (other != node &&
		    strcasecmp(other->object->provider_id, node->object->provider_id) == 0)
			return true;
	}
	return false;
}

void node_describe_usage(const struct node *node, struct nic_usage *usage)
{
	const struct kube_pod *pod = store_first_pod_on(node->nodes->options->store, node->name);
	const char *missing = vnet_lease_missing(lease_of(node));
	char text[ADDR_TEXT_SIZE];

	for (; pod; pod = store_next_pod_on(pod)) {
		const char *addr = address_of(pod, text);

		addr_list_add(&usage->published, addr);
		if (addr_list_has(missing, addr) && !addr_list_has(node->refused ?: "", addr))
			addr_list_add(&usage->missing, addr);
	}
	snprintf(usage->requested.text, sizeof(usage->requested.text), "%s",
		 node_request(node).addrs);
	if (node->started_ms < node->unsure_until_ms)
		usage->unsure = usage->requested;
	if (is_answered(node))
		snprintf(usage->agreed.text, sizeof(usage->agreed.text), "%s",
			 answer_of(node).addrs);
	usage->may_release =
		node->release_ms && node->started_ms >= node->release_ms && !shares_machine(node);
}

bool node_reports_missing(const struct node *node)
{
	return *vnet_lease_missing(lease_of(node));
}

/* ---- Giving back ---- */

static void set_request(struct node *node, const char *addrs)
{
	int64_t newest = MAX(release_read(&node->object->meta).id, answer_of(node).id);
	struct release last = node_request(node);
	char *copy;

	/* Another leader's request can stand only if it is empty, since its answer will not count.
	 */
	if (last.id >= newest && strcmp(last.addrs, addrs) == 0 && (node->request_id || !*addrs))
		return;
	copy = strdup(addrs);
	if (!copy)
		return;
	free(node->requested);
	node->requested = copy;

	/* With the time in it, an id is new even to a leader whose view of the Node is old. */
	newest = MAX(newest, node->request_id);
	node->request_id = MAX(newest + 1, (int64_t)(clock_ns(CLOCK_REALTIME) / 1000000));
}

void node_update_request(struct node *node, const struct nic_findings *found)
{
	struct addr_list wanted = {};
	char addr[ADDR_TEXT_SIZE];

	for (const char *cursor = node_request(node).addrs; addr_list_next(&cursor, addr);) {
		if (!addr_list_has(found->held.text, addr) &&
		    (!is_answered(node) || addr_list_has(answer_of(node).addrs, addr)))
			addr_list_add(&wanted, addr);
	}
	node->set_aside = found->set_aside;
	for (const char *cursor = found->surplus.text; addr_list_next(&cursor, addr);)
		addr_list_add(&wanted, addr);
	set_request(node, wanted.text);
}

/* ---- Lost addresses ---- */

void node_note_refused(struct node *node, const char *addrs)
{
	char *all = text_printf("%s %s", node->refused ?: "", addrs);

	free(node->refused);
	node->refused = all;
}

static void on_deleted(void *context, const struct kube_reply *reply)
{
	if (reply->error && reply->error != -ENOENT && reply->error != -EEXIST)
		log_warn("cannot delete a pod that has lost its address: %s; trying again",
			 reply->message);
}

/* An eviction would wait for a disruption budget, which counts this pod as serving. */
static void delete_pod(struct kube_session *session, const struct kube_pod *pod)
{
	AUTO(free) char *path = kube_path(KUBE_POD, pod->meta.namespace, pod->meta.name);
	AUTO(cJSON_Delete) cJSON *options = cJSON_CreateObject();
	cJSON *conditions = cJSON_AddObjectToObject(options, "preconditions");

	if (cJSON_AddStringToObject(conditions, "uid", pod->meta.uid))
		kube_requests_send(&session->requests, "DELETE", path, options, KUBE_NO_REPLY,
				   on_deleted, NULL);
}

/* Nothing would recreate a pod that has no controller, or the static pod behind a mirror. */
static bool is_recreated(const struct kube_pod *pod)
{
	return *pod->workload_kind && strcmp(pod->workload_kind, "Node") != 0;
}

/* Returns whether the pod is being deleted. */
static bool give_up(struct node *node, const struct kube_pod *pod, const char *addr)
{
	struct kube_session *session = node->nodes->options->session;
	bool recreated = is_recreated(pod);
	char text[KUBE_EVENT_MESSAGE_MAX];

	snprintf(text, sizeof(text), "Azure took the address %s from node %s for good: %s", addr,
		 node->name,
		 recreated ? "deleting the pod, so that it is recreated"
			   : "delete the pod and create it again, since it has no controller");
	log_warn("pod %s/%s: %s", pod->meta.namespace, pod->meta.name, text);
	kube_record_event(session->recorder, &pod->meta, KUBE_WARNING, "AddressLost", text);
	if (recreated)
		delete_pod(session, pod);
	return recreated;
}

/*
 * IMDS may lag and so may a Pod's status, so the agent and ARM must both say that it is gone. They
 * must also mean the same NIC, which they do not while their settings or the Node's labels differ.
 */
void node_handle_losses(struct node *node, const char *held, bool settled)
{
	const struct kube_pod *pod = store_first_pod_on(node->nodes->options->store, node->name);
	const char *missing = vnet_lease_missing(lease_of(node));
	bool same_nic = addr_list_has(held, vnet_lease_missing_from(lease_of(node)));
	uint64_t now = monotonic_ms();
	uint64_t since_ms = node->lost_since_ms ?: now;
	char text[ADDR_TEXT_SIZE];

	node->lost_since_ms = 0;
	for (; pod && same_nic; pod = store_next_pod_on(pod)) {
		const char *addr = address_of(pod, text);

		if (pod->meta.deleting || !addr_list_has(missing, addr) ||
		    addr_list_has(held, addr))
			continue;
		node->lost_since_ms = settled ? 0 : since_ms;
		if ((settled || now - since_ms >= LOSS_PATIENCE_MS) && give_up(node, pod, addr))
			node->due_ms = MIN(node->due_ms, now + LOSS_RECHECK_MS);
	}
	if (!*missing)
		free(take(node->refused));
}
