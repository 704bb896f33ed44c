/* Keeps the node's key Lease as it should be: in the API server, or as a file among the manifests.
 */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "agent/cluster/cluster.h"
#include "agent/fabric/encryption/internal.h"
#include "agent/host/vnet.h"
#include "agent/ipam/claim.h"
#include "lib/azure/addr_list.h"
#include "lib/base/backoff.h"
#include "lib/base/file.h"
#include "lib/base/log.h"
#include "lib/base/text.h"

#define RETRY_MIN_MS 500
#define RETRY_MAX_MS 30000

/* A manifest that names no namespace is in the default one. */
const char *leases_namespace(const struct agent *agent)
{
	const struct kube_session *session = cluster_session(agent->cluster);

	return session ? session->namespace : "default";
}

static void note_result(struct encryption *encryption, int err, const char *message)
{
	encryption->publish_error[0] = '\0';
	if (!err) {
		encryption->backoff_ms = 0;
		return;
	}
	snprintf(encryption->publish_error, sizeof(encryption->publish_error), "%s", message);
	if (!encryption->backoff_ms)
		log_warn("cannot write the Lease " KEY_LEASE_PREFIX "%s: %s; trying again",
			 encryption->agent->node_name, message);
	encryption->not_before_ms = monotonic_ms() + backoff_double(&encryption->backoff_ms,
								    RETRY_MIN_MS, RETRY_MAX_MS);
}

/* Success shows in the store. Until then the Lease is not written again. */
static void on_written(void *context, const struct kube_reply *reply)
{
	struct encryption *encryption = context;

	encryption->writing = false;
	encryption->not_before_ms = monotonic_ms() + RETRY_MIN_MS;
	note_result(encryption, reply->error, reply->message);
	reconciler_mark(encryption->reconciler);
}

/* Without a body, these two delete the Lease. */
static int send_request(struct encryption *encryption, const char *name, const cJSON *body,
			const struct kube_lease *stored)
{
	struct kube_session *session = cluster_session(encryption->agent->cluster);
	AUTO(free) char *path = kube_path(KUBE_LEASE, session->namespace, stored ? name : NULL);
	AUTO(cJSON_Delete) cJSON *options = body ? NULL : claim_delete_options(stored);
	const char *method = stored ? "PUT" : "POST";
	int err = kube_requests_send(&session->requests, body ? method : "DELETE", path,
				     body ? body : options, body ? KUBE_LEASE : KUBE_NO_REPLY,
				     on_written, encryption);

	encryption->writing = !err;
	return err;
}

static int write_file(struct encryption *encryption, const char *name, const cJSON *body)
{
	const char *folder = config_string(encryption->agent->config, "manifests");
	AUTO(free) char *path = text_printf("%s/%s.json", folder, name);
	AUTO(free) char *text = body ? cJSON_Print(body) : NULL;

	encryption->not_before_ms = monotonic_ms() + RETRY_MIN_MS;
	if (!path || (body && !text))
		return -ENOMEM;
	if (body)
		return file_write_atomic(path, text, strlen(text), 0644);
	return unlink(path) ? -errno : 0;
}

/* Until IMDS has answered, the addresses that an earlier agent published are the best guess. */
static void list_addresses(const struct agent *agent, const char *before, struct addr_list *out)
{
	const struct ip_addr *addrs;

	if (agent->vnet && !vnet_is_known(agent->vnet))
		snprintf(out->text, sizeof(out->text), "%s", before);
	else if (agent->vnet)
		for (size_t i = 0, count = vnet_nic_addrs(agent->vnet, &addrs); i < count; i++)
			text_append(out->text, sizeof(out->text), "%s%s", i ? " " : "",
				    addr_text(&addrs[i]));
}

/* Returns whether the stored Lease is right. Otherwise it gives the body to write, if it can. */
static bool compare_lease(const struct encryption *encryption, const struct kube_node *node,
			  const struct kube_lease *stored, cJSON **body)
{
	struct addr_list addresses = {};
	struct key_lease held = { .addresses = "" };
	struct key_lease wanted = {
		.keys = { encryption->devices[0].state.public_key,
			  encryption->devices[1].state.public_key },
		.current = encryption->current,
		.port = encryption->context.port,
		.refuses_cleartext = encryption->required,
		.addresses = addresses.text,
	};
	bool valid = key_lease_node(stored) && !key_lease_read(stored, &held);

	if (encryption->agent->vnet && encryption->required)
		vnet_set_published(encryption->agent->vnet, held.addresses);
	list_addresses(encryption->agent, held.addresses, &addresses);
	if (valid && key_lease_equal(&held, &wanted) &&
	    strcmp(stored->owner_uid, node->meta.uid) == 0)
		return true;
	*body = key_lease_write(&wanted, node, stored);
	return false;
}

void publish_lease(struct encryption *encryption)
{
	const struct agent *agent = encryption->agent;
	const struct kube_session *session = cluster_session(agent->cluster);
	const struct kube_node *node = store_node(agent->store, agent->node_name);
	AUTO(free) char *name = text_printf(KEY_LEASE_PREFIX "%s", agent->node_name);
	AUTO(cJSON_Delete) cJSON *body = NULL;
	const struct kube_lease *stored;
	int err;

	if (!name)
		return;
	stored = key_lease_find(agent->store, leases_namespace(agent), agent->node_name);
	encryption->published =
		agent->encrypts ? node && compare_lease(encryption, node, stored, &body) : !stored;
	if (encryption->published) {
		encryption->publish_error[0] = '\0';
		encryption->not_before_ms = 0;
	}
	if (encryption->published || (agent->encrypts && !body) || encryption->writing ||
	    monotonic_ms() < encryption->not_before_ms)
		return;
	err = session ? send_request(encryption, name, body, stored)
		      : write_file(encryption, name, body);
	if (err)
		note_result(encryption, err, strerror(-err));
}
