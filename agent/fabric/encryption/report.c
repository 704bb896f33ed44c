/* Encryption in `weft status`, and so in `weft doctor`, and in the metrics. */
#include <stdio.h>

#include "agent/fabric/encryption/internal.h"
#include "lib/base/text.h"
#include "lib/http/metrics.h"

#define PROBLEMS_SHOWN 10

enum peer_state {
	PEER_ENCRYPTED,
	PEER_CLEARTEXT,
	PEER_BLOCKED,
	PEER_STATES,
};

static const char *const state_names[PEER_STATES] = { "encrypted", "cleartext", "blocked" };

struct tally {
	size_t peers[PEER_STATES];
	size_t accept_cleartext; /* other nodes that do, or have not said */
};

static struct tally count_peers(const struct encryption *encryption)
{
	struct tally tally = {};

	for (size_t i = 0; i < encryption->members.count; i++) {
		const struct member *member = &encryption->members.items[i];

		if (member->path)
			tally.peers[PEER_ENCRYPTED]++;
		else
			tally.peers[encryption->required ? PEER_BLOCKED : PEER_CLEARTEXT]++;
		tally.accept_cleartext += member->fault || !member->published.refuses_cleartext;
	}
	return tally;
}

/* Whether every node of the cluster has a key, and has said that it refuses cleartext. */
static bool is_complete(const struct encryption *encryption, const struct tally *tally)
{
	return encryption->required && encryption->published && !tally->accept_cleartext &&
	       tally->peers[PEER_ENCRYPTED] == encryption->members.count;
}

static void summarise(const struct encryption *encryption, const struct tally *tally,
		      struct status *status)
{
	char text[200] = "WireGuard, ";

	if (is_complete(encryption, tally))
		text_append(text, sizeof(text), "every path between nodes is encrypted");
	else
		text_append(text, sizeof(text), "encrypted to %zu of %zu other nodes",
			    tally->peers[PEER_ENCRYPTED], encryption->members.count);
	if (!encryption->required)
		text_append(text, sizeof(text), "; in transition, so cleartext is allowed");
	else if (tally->accept_cleartext)
		text_append(text, sizeof(text), "; cleartext is refused here, but not yet on %zu",
			    tally->accept_cleartext);
	if (rotation_is_under_way(encryption))
		text_append(text, sizeof(text), "; the previous key is kept for %zu",
			    rotation_awaited(encryption, time(NULL)));
	status_summary(status, "%s", text);
}

static void report_members(const struct encryption *encryption, struct status *status)
{
	size_t shown = 0;

	for (size_t i = 0; i < encryption->members.count && shown < PROBLEMS_SHOWN; i++) {
		const struct member *member = &encryption->members.items[i];

		/* In a transition, nodes without a key are expected. */
		if (member->fault && (encryption->required || member->lease)) {
			status_problem(status,
				       "Check that its agent runs with encryption: wireguard, or "
				       "delete the Node if its machine is gone.",
				       "node %s %s, so pods' traffic with it is %s",
				       member->node->meta.name, member->fault,
				       encryption->required ? "dropped" : "in clear");
			shown++;
		} else if (member_is_silent(member) && handshakes_are_overdue(encryption)) {
			status_problem(
				status,
				"Check that it is up, and that security groups and firewalls "
				"allow wireguard.port and the next port both ways.",
				"node %s has not completed a WireGuard handshake",
				member->node->meta.name);
			shown++;
		} else if (!addr_is_unset(&member->contested)) {
			status_problem(
				status, "Delete whichever Node no longer has the address.",
				"node %s and another both claim %s, so neither is trusted with it",
				member->node->meta.name, addr_text(&member->contested));
			shown++;
		}
	}
}

void encryption_status(struct agent *agent, struct status *status)
{
	const struct encryption *encryption = agent->encryption;
	const struct device *device = &encryption->devices[encryption->current];
	struct tally tally = count_peers(encryption);
	cJSON *fields = status_fields(status), *peers;

	cJSON_AddBoolToObject(fields, "enabled", agent->encrypts);
	if (encryption->problem[0])
		status_problem(status,
			       "Free the port or change wireguard.port, or raise tables.encrypted, "
			       "as the message says.",
			       "%s", encryption->problem);
	if (encryption->publish_error[0])
		status_problem(status,
			       "Check the API server, and the admission policy weft-leases.",
			       "cannot write the Lease " KEY_LEASE_PREFIX "%s: %s",
			       agent->node_name, encryption->publish_error);
	if (!agent->encrypts) {
		status_summary(status, "off%s",
			       device->created_s ? ", but still decrypting what others send" : "");
		return;
	}
	summarise(encryption, &tally, status);
	cJSON_AddBoolToObject(fields, "complete", is_complete(encryption, &tally));
	cJSON_AddBoolToObject(fields, "transition", !encryption->required);
	cJSON_AddBoolToObject(fields, "rotating", rotation_is_under_way(encryption));
	cJSON_AddStringToObject(fields, "publicKey", wireguard_key_text(&device->state.public_key));
	cJSON_AddNumberToObject(fields, "port", encryption->context.port);
	cJSON_AddNumberToObject(fields, "plans", (double)encryption->plans);
	peers = cJSON_AddObjectToObject(fields, "peers");
	for (enum peer_state state = 0; state < PEER_STATES; state++)
		cJSON_AddNumberToObject(peers, state_names[state], (double)tally.peers[state]);
	report_members(encryption, status);
}

void encryption_metrics(struct agent *agent, struct metrics *metrics)
{
	const struct encryption *encryption = agent->encryption;
	struct tally tally = count_peers(encryption);

	if (!agent->encrypts)
		return;
	metrics_gauge(metrics, "weft_encryption_complete",
		      "1 if every node has a key and refuses cleartext.",
		      is_complete(encryption, &tally));
	metrics_family(metrics, "weft_encryption_peers", METRIC_GAUGE,
		       "Other nodes, by what happens to pods' traffic to them.");
	for (enum peer_state state = 0; state < PEER_STATES; state++)
		metrics_sample(metrics, LABELS("state", state_names[state]),
			       (double)tally.peers[state]);
	metrics_gauge(metrics, "weft_encryption_key_age_seconds", "The age of the node's key.",
		      (double)(time(NULL) - encryption->devices[encryption->current].created_s));
	metrics_counter(metrics, "weft_encryption_rotations_total",
			"Finished rotations of the key.", (double)encryption->rotations);
}
